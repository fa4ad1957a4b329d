#pragma once

#include <allstep/detail/stateful.h>
#include <allstep/replica.h>

#include <map>
#include <string>

#include "runtime/context/sharded_parameters.h"
#include "runtime/replica/buffer_sync.h"

// A model's tensors in a checkpoint.
namespace allstep::detail {

/// A tensor's name without what torch.compile() and checkpoint_wrapper() add to it.
std::string uncompiled_name(std::string name);

/// Gives `target` the values of `saved`, and its type and shape too if they differ.
void assign_tensor(const at::Tensor& target, const at::Tensor& saved);

/// Parameters that a checkpoint goes without, by name. It keeps their weight_fingerprint(), and is
/// loaded only into a model that has the same.
using LeftOut = std::map<std::string, std::string>;

std::string weight_fingerprint(const at::Tensor& parameter);

/// None unless the model has sharded parameters.
std::vector<ParameterShard> shards_of(const Model& model);

/// For a checkpoint, a buffer that differs between ranks is saved for each of them. One whose shape
/// is no longer that in `first_shapes` will be resized when it is loaded.
StateDict model_state_dict(const Group& group, const Model& model, const NamedTensors& buffers,
                           Scope scope, const BufferShapes& first_shapes, const LeftOut& left_out);

/// Changes nothing if it throws. It does not matter which parameters were sharded when saved.
void load_model(const Model& model, const NamedTensors& buffers, const StateSource& source);

}  // namespace allstep::detail
