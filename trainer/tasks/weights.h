#pragma once

#include <cstdint>

#include "trainer/config/config.h"
#include "trainer/tasks/module.h"

namespace allstep::trainer {

/// What checkpoints call the model.
inline const std::string kModelName = "model";

/// The tensors of a safetensors file, of an index's shards, or of a folder from the hub; or the
/// model's in a checkpoint folder.
NamedTensors read_weights(const Path& path);

/// A hash of whatever read_weights() takes. It differs between weights, but not between copies of
/// them.
std::uint64_t weights_fingerprint(const Path& path);

/// Copies `weights` into the model. Throws an InputError that names `origin` if a tensor is
/// missing, left over, or of another shape. With `keep_head` the last layer stays as it is.
void load_weights(const torch::nn::Module& model, const NamedTensors& weights, const Path& origin,
                  bool keep_head = false);

/// Unlike Module::to(), leaves integer buffers alone, and for bfloat16 the BatchNorm layers too.
void convert(const torch::nn::Module& model, at::Device device, at::ScalarType dtype);

/// Applies model.freeze.
void freeze(const torch::nn::Module& model, const Config& config);

/// Each parameter once, however many names it has.
std::vector<at::Tensor> distinct_parameters(const torch::nn::Module& model);

}  // namespace allstep::trainer
