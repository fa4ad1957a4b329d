#pragma once

#include <functional>

#include "trainer/config/config.h"
#include "trainer/data/dataset.h"
#include "trainer/tasks/module.h"

namespace allstep::trainer {

using Layer = std::function<at::Tensor(const at::Tensor&)>;

struct Blueprint {
  const ModelConfig& config;
  const Signature& signature;
  bool norms_span_ranks = false;  ///< Whether the replica gives BatchNorm other ranks' samples too.
};

// Each network registers its tensors under `root`, and returns its forward pass.
Layer make_mlp(const Node& root, const Blueprint& blueprint);
Layer make_cnn(const Node& root, const Blueprint& blueprint);
/// The tensors have torchvision's names.
Layer make_resnet18(const Node& root, const Blueprint& blueprint);
/// The tensors have the names of Hugging Face's GPT2LMHeadModel.
Layer make_gpt(const Node& root, const Blueprint& blueprint);

}  // namespace allstep::trainer
