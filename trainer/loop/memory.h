#pragma once

#include <sys/resource.h>

#include <optional>
#include <string>

#include "trainer/loop/job.h"

// Linux promises more memory than it has, and then kills a process without a word. The checks in
// this file fail first, with a message.
namespace allstep::trainer {

/// While it lives, allocations fail once they pass a rank's share of the host's memory.
class MemoryCap {
 public:
  explicit MemoryCap(int local_ranks);
  MemoryCap(const MemoryCap&) = delete;
  MemoryCap& operator=(const MemoryCap&) = delete;
  ~MemoryCap();

 private:
  rlimit before_{};
};

/// Collective. Refuses a job on CPUs whose weights, gradients and optimizer cannot fit.
void require_room_to_train(const TrainerJob& job);

/// If `message` tells of a failed allocation, returns a clearer one that names the keys to lower.
std::optional<std::string> explain_out_of_memory(const std::string& message, const Config& config);

}  // namespace allstep::trainer
