#pragma once

#include <string>

namespace allstep::detail {

inline constexpr const char* kHalfMasterKernel = "update_half_masters";
inline constexpr const char* kBFloat16MasterKernel = "update_bfloat16_masters";

/// A CUDA binary with both kernels, for GPUs of a compute capability such as 90. NVRTC makes it, so
/// that building allstep needs no CUDA compiler. This needs no GPU either.
std::string compile_master_kernels(int capability);

}  // namespace allstep::detail
