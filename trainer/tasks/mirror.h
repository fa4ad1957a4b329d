#pragma once

#include <allstep/checkpoints.h>
#include <allstep/replica.h>

#include "trainer/tasks/module.h"

// A model in another language is a torch::nn::Module to the trainer: its mirror, which holds the
// same tensors under the same names.
namespace allstep::trainer {

/// What a mirror passes on to the model.
struct Original {
  std::function<void(bool)> set_training;
  /// Collective. Called before a replica is made of it.
  std::function<void()> join_replica;
  /// For its state that is no parameter or buffer, if it has any.
  std::function<Value()> save;
  std::function<void(const Value&)> restore;
};

std::shared_ptr<torch::nn::Module> make_mirror(Original original);

/// Gives a mirror its tensors, at first and whenever the model has replaced a buffer.
void reflect(torch::nn::Module& mirror, NamedTensors parameters, NamedTensors buffers);

/// Stands for the place that the CPU's generator is at, without moving it.
std::uint32_t peek_at_random_stream();

// These take any module.
detail::Model for_replica(torch::nn::Module& module, at::Device device);
void track_other_state(const torch::nn::Module& module, Checkpoints& checkpoints);

}  // namespace allstep::trainer
