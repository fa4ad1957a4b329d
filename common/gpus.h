#pragma once

#include <string>
#include <vector>

namespace allstep::detail {

struct GpuInfo {
  /// As sysfs spells it: "0000:3b:00.0".
  std::string bus_id;
  std::string name;
};

/// What the CUDA driver offers. Only it knows what containers, MIG and CUDA_VISIBLE_DEVICES leave.
struct GpuProbe {
  enum class Outcome {
    /// There is no libcuda.so.1, or only the toolkit's stub.
    NoDriver,
    /// The driver works, and shows this process no device.
    NoGpu,
    /// There may well be GPUs, so falling back to the CPU would be an accident.
    DriverFails,
    Found,
  };

  Outcome outcome = Outcome::NoDriver;
  /// In CUDA's order. Empty unless Found.
  std::vector<GpuInfo> gpus;
  /// For DriverFails: "cuInit failed with error 803 (what the driver calls it)", or the like.
  std::string problem;
};

/// Starts the driver in this process, after which a forked child cannot use it.
GpuProbe probe_gpus();

/// Asks in a child process, so that the caller keeps none of the driver's threads and memory, and
/// survives its crash. The caller must have no other thread.
GpuProbe probe_gpus_in_child();

}  // namespace allstep::detail
