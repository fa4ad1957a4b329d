#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace allstep::detail {

/// Copies of a device's tensors in pinned memory, which the next copies use again.
class PinnedCopies {
 public:
  /// Replaces each of the tensors, which are on one device, by its copy. Waits for the device once.
  void take(std::vector<at::Tensor*> tensors);

 private:
  /// LibTorch rounds pinned memory up to a power of two, so these have such sizes and are packed.
  std::vector<at::Tensor> blocks_;
};

}  // namespace allstep::detail
