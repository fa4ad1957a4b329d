#pragma once

#include <allstep/group.h>

namespace allstep::detail {

/// Collective. torch::batch_norm() in training mode, over all ranks. The four tensors after the
/// input may be undefined.
at::Tensor sync_batch_norm(const Group& group, const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias, const at::Tensor& running_mean,
                           const at::Tensor& running_var, double momentum, double eps,
                           const Call& call);

}  // namespace allstep::detail
