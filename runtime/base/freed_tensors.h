#pragma once

#include <ATen/core/Tensor.h>

namespace allstep::detail {

/// Whether a dense tensor has elements but no memory, as a parameter of FSDP2's has between its
/// gathers. Operators do not check that, and crash.
inline bool is_freed(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_nested() && tensor.numel() > 0 &&
         tensor.storage().nbytes() == 0;
}

}  // namespace allstep::detail
