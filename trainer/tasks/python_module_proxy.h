#pragma once

#include <allstep/checkpoints.h>
#include <allstep/replica.h>

#include "trainer/tasks/module.h"

// The trainer sees a Python model through a proxy: a torch::nn::Module that holds the same tensors
// under the same names.
namespace allstep::trainer {

/// Writes into `target` the files with which the model's own library, such as transformers, opens
/// the finished model in `folder`. Empty for a model without such a library.
using Exporter =
    std::function<void(const std::filesystem::path& folder, const std::filesystem::path& target)>;

/// What a proxy calls in the Python model.
struct Callbacks {
  std::function<void(bool)> set_training;
  /// Collective. Called before a replica is made of the model.
  std::function<void()> join_replica;
  decltype(detail::Model::sync_layers) sync_layers;
  bool has_batch_norm = false;
  /// Empty unless the model has state beside its parameters and buffers.
  std::function<Value()> save;
  std::function<void(const Value&)> restore;
  Exporter exporter;
};

std::shared_ptr<torch::nn::Module> make_proxy(Callbacks callbacks);

/// Gives a proxy its tensors, at first and whenever the model has replaced a buffer.
void refresh(torch::nn::Module& proxy, NamedTensors parameters, NamedTensors buffers);

/// The next number of the CPU's generator, which is left where it is.
std::uint32_t peek_at_random_stream();

// The next four functions take any module, whether it is a proxy or not.
detail::Model for_replica(torch::nn::Module& module, at::Device device);
bool has_batch_norm(const torch::nn::Module& module);
void track_other_state(const torch::nn::Module& module, Checkpoints& checkpoints);
Exporter exporter_of(const torch::nn::Module& module);

}  // namespace allstep::trainer
