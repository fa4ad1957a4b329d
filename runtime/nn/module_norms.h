#pragma once

#include <allstep/replica.h>

#include <map>
#include <memory>

#include "runtime/nn/stock_norms.h"

namespace allstep::detail {

/// Whether the module has a layer that ModuleNorms would list.
bool has_batch_norm(const torch::nn::Module& module);

/// Model::sync_layers for a LibTorch module.
class ModuleNorms {
 public:
  explicit ModuleNorms(torch::nn::Module& module) : module_(module) {}

  std::vector<SyncedLayer> sync(const Group& group, int replica, bool stock_too);

 private:
  struct Known {
    std::shared_ptr<torch::nn::Module> layer;  ///< So that no other gets its address.
    std::string name;
    std::unique_ptr<StockNorm> stock;
  };

  torch::nn::Module& module_;
  std::map<const torch::nn::Module*, Known> known_;
  bool has_listed_ = false;
  int late_layers_ = 0;
};

}  // namespace allstep::detail
