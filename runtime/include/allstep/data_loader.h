#pragma once

#include <allstep/sampler.h>
#include <torch/data/example.h>
#include <torch/data/transforms/stack.h>

#include <optional>

namespace allstep {

/// torch::data::transforms::Stack for a DistributedSampler: an empty share, on which Stack throws,
/// gives an Example whose tensors are undefined.
struct Stack : torch::data::transforms::Stack<> {
  torch::data::Example<> apply_batch(std::vector<torch::data::Example<>> examples) override {
    if (examples.empty()) return {};
    return torch::data::transforms::Stack<>::apply_batch(std::move(examples));
  }
};

}  // namespace allstep
