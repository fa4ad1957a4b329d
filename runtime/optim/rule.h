#pragma once

#include <ATen/core/Tensor.h>
#include <allstep/detail/update_rule.h>

#include <vector>

#include "runtime/kernels/simd.h"

// The arithmetic of the optimizers, on runs of elements.
namespace allstep::detail {

/// Throws if an option is out of range.
void check_rule(const UpdateRule& rule);

/// The names of the tensors that the rule keeps per parameter, as torch.optim has them.
std::vector<const char*> moment_names(const UpdateRule& rule);

/// For the kernels. `step` counts from 1.
Update update_at(const UpdateRule& rule, std::int64_t step, double gradient_scale);

/// One-dimensional tensors of one type.
struct UpdateBatch {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  std::array<std::vector<at::Tensor>, 2> moments;
};

/// The same update through ATen's fused kernels, for GPUs and half types.
void update_with_aten(const UpdateRule& rule, std::int64_t step, const UpdateBatch& batch);

}  // namespace allstep::detail
