#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

namespace allstep {

/// torch.autocast for C++. Keep one alive around forward and the loss, but not around backward.
class Autocast {
 public:
  /// `dtype` is kBFloat16, or kHalf together with ReplicaOptions::loss_scaling.
  Autocast(c10::Device device, c10::ScalarType dtype);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  c10::ScalarType previous_dtype_;
};

}  // namespace allstep
