#pragma once

#include <string>

#include "common/gpus.h"

namespace allstep::detail {

/// What device="auto" goes by.
struct DeviceEvidence {
  GpuProbe probe;
  bool has_device_files = false;  ///< The kernel shows this process an NVIDIA GPU.
  bool built_with_cuda = false;
  std::string visible_devices;  ///< CUDA_VISIBLE_DEVICES.
};

/// "cpu" or "cuda". Throws or warns where the CPU would be an accident.
std::string choose_device(const DeviceEvidence& evidence);

/// The same for this process.
std::string choose_device();

}  // namespace allstep::detail
