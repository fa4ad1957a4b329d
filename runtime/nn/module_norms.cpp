#include "runtime/nn/module_norms.h"

#include <allstep/sync_batch_norm.h>
#include <torch/nn/modules/batchnorm.h>

#include <algorithm>
#include <set>

#include "common/text.h"

namespace allstep::detail {
namespace {

namespace nn = torch::nn;

at::Tensor own_tensor(const nn::Module& layer, const std::string& name) {
  for (const auto& tensors : {layer.named_parameters(false), layer.named_buffers(false)}) {
    if (const at::Tensor* found = tensors.find(name)) return *found;
  }
  return {};
}

/// A module that keeps running statistics counts too, as it may call at::batch_norm() by itself.
bool is_batch_norm(const nn::Module& layer) {
  return layer.as<SyncBatchNormImpl>() != nullptr || layer.as<nn::BatchNorm1dImpl>() != nullptr ||
         layer.as<nn::BatchNorm2dImpl>() != nullptr || layer.as<nn::BatchNorm3dImpl>() != nullptr ||
         own_tensor(layer, "running_mean").defined();
}

std::unique_ptr<StockNorm> intercept(const Group& group, const nn::Module& layer,
                                     const std::string& name) {
  const at::Tensor weight = own_tensor(layer, "weight");
  const at::Tensor running_mean = own_tensor(layer, "running_mean");
  if (!weight.defined() && !running_mean.defined()) {
    throw Error(concat("BatchNorm layer ", name,
                       " has neither weights nor running statistics, so allstep cannot give it the "
                       "global batch: use allstep::SyncBatchNorm, or BatchNormMode::Local"));
  }
  return std::make_unique<StockNorm>(group, name, weight, running_mean,
                                     [&layer] { return layer.is_training(); });
}

}  // namespace

bool has_batch_norm(const nn::Module& module) {
  return is_batch_norm(module) || std::ranges::any_of(module.children(), [](const auto& child) {
           return has_batch_norm(*child);
         });
}

std::vector<SyncedLayer> ModuleNorms::sync(const Group& group, int replica, bool stock_too) {
  std::set<const nn::Module*> present;
  std::vector<SyncedLayer> layers;
  const auto visit = [&](const std::string& path, nn::Module& layer,
                         const std::shared_ptr<nn::Module>& owner) {
    if (!is_batch_norm(layer) || !present.insert(&layer).second) return;
    auto* always = layer.as<SyncBatchNormImpl>();
    const bool is_new = !known_.contains(&layer);
    Known& known = known_[&layer];
    if (is_new) {
      // A later layer may come to the path that an earlier one is named after.
      known = {owner, concat(path, path.empty() ? "" : " ", "of replica ", replica,
                             has_listed_ ? concat(", addition ", ++late_layers_) : "")};
    }
    if (always != nullptr) {
      if (is_new) always->join_replica(known.name);
    } else if (!stock_too) {
      return known.stock.reset();
    } else if (!known.stock) {
      known.stock = intercept(group, layer, known.name);
    }
    layers.push_back({known.name, own_tensor(layer, "running_mean"),
                      own_tensor(layer, "running_var"), own_tensor(layer, "num_batches_tracked"),
                      is_new && has_listed_ && known.stock && layer.is_training()});
  };
  visit("", module_, nullptr);
  for (const auto& item : module_.named_modules("", /*include_self=*/false)) {
    visit(item.key(), *item.value(), item.value());
  }
  std::erase_if(known_, [&](const auto& entry) { return !present.contains(entry.first); });
  has_listed_ = true;
  return layers;
}

}  // namespace allstep::detail
