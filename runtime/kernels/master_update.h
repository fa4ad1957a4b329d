#pragma once

// The operator allstep::master_update_, which runs master_kernel.h. The runtime implements it for
// CPUs, and the CUDA plugin for GPUs.

#include <ATen/core/Tensor.h>

#include <cstring>
#include <optional>

#include "runtime/kernels/master_kernel.h"

namespace allstep::detail {

struct UpdateBatch;
struct UpdatePass;

/// Calls the operator on a batch whose runs have master weights.
void update_with_masters(const UpdateBatch& batch, const UpdatePass& pass);

/// The operator, given a function that runs one launch on weights that are like its first argument.
template <void (*Launch)(const at::Tensor&, const MasterLaunch&)>
void master_update_by(at::TensorList weights, at::TensorList grads, at::TensorList masters,
                      at::TensorList first_moments, at::TensorList second_moments,
                      at::TensorList state_steps, at::ArrayRef<double> rule,
                      const std::optional<at::Tensor>& grad_scale,
                      const std::optional<at::Tensor>& found_inf) {
  const auto floats = [](at::TensorList tensors, std::size_t index) {
    return tensors.empty() ? nullptr : tensors[index].data_ptr<float>();
  };
  const auto number = [](const std::optional<at::Tensor>& tensor) {
    return tensor && tensor->defined() ? tensor->const_data_ptr<float>() : nullptr;
  };
  MasterLaunch launch{.divisor = number(grad_scale), .found_inf = number(found_inf)};
  TORCH_CHECK(rule.size() * sizeof(double) == sizeof launch.rule, "the rule has another length");
  std::memcpy(&launch.rule, rule.data(), sizeof launch.rule);
  for (std::size_t index = 0; index < weights.size(); ++index) {
    const std::size_t place = index % MasterLaunch::kMostRuns;
    const std::int64_t count = weights[index].numel();
    launch.runs[place] = {weights[index].data_ptr(),
                          grads[index].data_ptr(),
                          floats(masters, index),
                          floats(first_moments, index),
                          floats(second_moments, index),
                          floats(state_steps, index),
                          count};
    launch.chunks += static_cast<int>((count + MasterLaunch::kChunk - 1) / MasterLaunch::kChunk);
    launch.chunks_end[place] = launch.chunks;
    if (place + 1 < MasterLaunch::kMostRuns && index + 1 < weights.size()) continue;
    Launch(weights[0], launch);
    launch.chunks = 0;
  }
}

}  // namespace allstep::detail
