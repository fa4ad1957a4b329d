// All that needs torch::nn, whose headers are slow to compile.

#include <allstep/replica.h>
#include <allstep/safetensors.h>
#include <allstep/sync_batch_norm.h>

#include "runtime/nn/batch_norm.h"

namespace allstep {
namespace {

void add_defined(const torch::OrderedDict<std::string, at::Tensor>& items, NamedTensors& tensors) {
  for (const auto& item : items) {
    if (item.value().defined()) tensors.emplace_back(item.key(), item.value());
  }
}

}  // namespace

detail::Model detail::model_on(torch::nn::Module& module, at::Device device) {
  module.to(device);
  for (const auto& item : module.named_modules("", /*include_self=*/false)) {
    if (auto* norm = item.value()->as<SyncBatchNormImpl>()) norm->join_replica(item.key());
  }
  Model model;
  add_defined(module.named_parameters(), model.parameters);
  // A C++ module registers its buffers once, so the walk is not repeated at each step.
  NamedTensors buffers;
  add_defined(module.named_buffers(), buffers);
  model.buffers = [buffers] { return buffers; };
  return model;
}

NamedTensors state_dict(const torch::nn::Module& module) {
  NamedTensors tensors;
  add_defined(module.named_parameters(), tensors);
  add_defined(module.named_buffers(), tensors);
  for (auto& [name, tensor] : tensors) tensor = tensor.detach();
  return tensors;
}

SyncBatchNormImpl::SyncBatchNormImpl(Group group, const torch::nn::BatchNormOptions& options)
    : Module("allstep::SyncBatchNorm"),
      options(options),
      group_(std::move(group)),
      name_(detail::name_new_layer(group_)) {
  const std::int64_t channels = options.num_features();
  if (options.affine()) {
    weight = register_parameter("weight", at::ones({channels}));
    bias = register_parameter("bias", at::zeros({channels}));
  }
  if (options.track_running_stats()) {
    running_mean = register_buffer("running_mean", at::zeros({channels}));
    running_var = register_buffer("running_var", at::ones({channels}));
    num_batches_tracked = register_buffer("num_batches_tracked", at::zeros({}, at::kLong));
  }
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input, const Call& call) {
  if (!is_training()) {
    return at::batch_norm(input, weight, bias, running_mean, running_var,
                          /*training=*/!options.track_running_stats(), /*momentum=*/0,
                          options.eps(), /*cudnn_enabled=*/true);
  }
  if (options.track_running_stats()) num_batches_tracked.add_(1);
  return detail::sync_batch_norm(group_, input,
                                 {name_, weight, bias, running_mean, running_var,
                                  options.momentum(), num_batches_tracked, options.eps()},
                                 call);
}

void SyncBatchNormImpl::join_replica(const std::string& path) {
  name_ = detail::name_layer_of_replica(group_, path);
}

}  // namespace allstep
