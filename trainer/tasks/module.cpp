#include "trainer/tasks/module.h"

#include <torch/nn/module.h>

namespace allstep::trainer {

NamedTensors named_parameters(const torch::nn::Module& module) {
  return module.named_parameters().pairs();
}

NamedTensors named_tensors(const torch::nn::Module& module) {
  NamedTensors tensors = named_parameters(module);
  for (const auto& buffer : module.named_buffers()) tensors.push_back(buffer.pair());
  return tensors;
}

bool is_training(const torch::nn::Module& module) { return module.is_training(); }

void set_training(torch::nn::Module& module, bool training) { module.train(training); }

Node::Node() : module_(std::make_shared<torch::nn::Module>()) {}

Node Node::operator/(const std::string& name) const {
  Node child;
  module_->register_module(name, child.module_);
  return child;
}

at::Tensor Node::parameter(const std::string& name, const at::Tensor& initial) const {
  return module_->register_parameter(name, initial);
}

at::Tensor Node::buffer(const std::string& name, const at::Tensor& initial) const {
  return module_->register_buffer(name, initial);
}

bool Node::training() const { return module_->is_training(); }

}  // namespace allstep::trainer
