#include <allstep/replica.h>
#include <allstep/safetensors.h>
#include <allstep/sync_batch_norm.h>
#include <torch/nn/modules/embedding.h>

#include "runtime/nn/batch_norm.h"
#include "runtime/nn/module_norms.h"

namespace allstep {
namespace {

void add_defined(const torch::OrderedDict<std::string, at::Tensor>& items, NamedTensors& tensors) {
  for (const auto& item : items) {
    if (item.value().defined()) tensors.emplace_back(item.key(), item.value());
  }
}

void add_sparse_tables(const torch::nn::Module& module, const std::string& prefix,
                       std::vector<std::string>& names) {
  const auto* const table = module.as<torch::nn::EmbeddingImpl>();
  const auto* const bags = module.as<torch::nn::EmbeddingBagImpl>();
  if ((table != nullptr && table->options.sparse()) ||
      (bags != nullptr && bags->options.sparse())) {
    names.push_back(prefix + "weight");
  }
  for (const auto& child : module.named_children()) {
    add_sparse_tables(*child.value(), prefix + child.key() + '.', names);
  }
}

/// Reaches a module's own parameters without the copy that named_parameters() makes.
struct ParameterAccess : torch::nn::Module {
  static const auto& of(const Module& module) { return module.*&ParameterAccess::parameters_; }
};

/// A module's tensors. Their names are put together again only if the module has changed.
class ModuleContents {
 public:
  explicit ModuleContents(const torch::nn::Module& module) : module_(module) { follow(); }

  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& buffers() const { return buffers_; }

  /// Returns whether a parameter or a submodule is another than at the last call.
  bool follow() {
    std::vector<const void*> members;
    members.reserve(members_.size());
    add_members(module_, members);
    if (members == members_) return false;
    members_ = std::move(members);
    parameters_.clear();
    buffers_.clear();
    add_defined(module_.named_parameters(), parameters_);
    add_defined(module_.named_buffers(), buffers_);
    return true;
  }

 private:
  static void add_members(const torch::nn::Module& module, std::vector<const void*>& members) {
    members.push_back(&module);
    for (const auto& item : ParameterAccess::of(module)) {
      members.push_back(item.value().unsafeGetTensorImpl());
    }
    for (const auto& child : module.children()) add_members(*child, members);
  }

  const torch::nn::Module& module_;
  std::vector<const void*> members_;
  NamedTensors parameters_;
  NamedTensors buffers_;
};

}  // namespace

detail::Model detail::model_on(torch::nn::Module& module, at::Device device) {
  module.to(device);
  const auto contents = std::make_shared<ModuleContents>(module);
  Model model{.parameters = contents->parameters()};
  add_sparse_tables(module, "", model.sparse);
  model.buffers = [contents] { return contents->buffers(); };
  model.compared_buffers = [contents] {
    NamedTensors buffers = contents->buffers();
    // Batch norm's statistics are global, or else were asked to be local.
    std::erase_if(buffers, [](const auto& named) { return is_running_statistic(named.first); });
    return buffers;
  };
  model.changed_parameters = [contents] {
    return contents->follow() ? std::optional(contents->parameters()) : std::nullopt;
  };
  model.sync_layers = std::bind_front(&ModuleNorms::sync, std::make_shared<ModuleNorms>(module));
  model.keep_modes = [&module] {
    std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes;
    for (const auto& inner : module.modules(/*include_self=*/false)) {
      modes.emplace_back(inner, inner->is_training());
    }
    return [&module, training = module.is_training(), modes] {
      module.train(training);
      for (const auto& [inner, on] : modes) inner->train(on);
    };
  };
  model.eval = [&module] { module.eval(); };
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

void SyncBatchNormImpl::join_replica(const std::string& name) { name_ = name; }

}  // namespace allstep
