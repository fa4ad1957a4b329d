#pragma once

#include <allstep/group.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any.h>
#include <torch/nn/options/batchnorm.h>
#include <torch/nn/pimpl.h>

#include <string>

namespace allstep {

/// BatchNorm1d, 2d or 3d over the samples of all ranks, with the same parameters and buffers.
///
/// In training mode forward() is collective, and so is its backward. Unlike LibTorch's layers in a
/// Replica, it takes a share with one value per channel, and batch_norm = Local leaves it as it is.
class SyncBatchNormImpl : public torch::nn::Module {
 public:
  SyncBatchNormImpl(Group group, const torch::nn::BatchNormOptions& options);

  at::Tensor forward(const at::Tensor& input, const Call& call = {});

  /// A Replica calls this with a name from the layer's path in its model.
  void join_replica(const std::string& name);

  torch::nn::BatchNormOptions options;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor num_batches_tracked;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(Call())})

 private:
  Group group_;
  std::string name_;  ///< Tells this layer's collectives from those of another.
};

TORCH_MODULE(SyncBatchNorm);

}  // namespace allstep
