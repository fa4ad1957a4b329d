#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace allstep {

struct GroupOptions {
  /// "shm", "nccl", "mpi", or "auto": ALLSTEP_BACKEND if that is set, else the best for the job.
  std::string backend = "auto";
  /// "cpu", "cuda", or "auto": ALLSTEP_DEVICE if that is set, else a GPU if there is one.
  std::string device = "auto";
  /// The deadline of every wait. Unset: ALLSTEP_TIMEOUT in seconds, else ten minutes.
  std::optional<std::chrono::duration<double>> timeout;
  /// Pins the calling thread, and those it starts later, to this rank's share of the cores: on GPUs
  /// those of the GPU's NUMA node.
  bool pin = false;
};

}  // namespace allstep
