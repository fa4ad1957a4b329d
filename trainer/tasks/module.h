#pragma once

#include <allstep/value.h>

#include <memory>

namespace torch::nn {
class Module;
}

// What the trainer needs of torch::nn::Module. Its header is slow to compile, so only module.cpp
// and python_module_proxy.cpp include it.
namespace allstep::trainer {

/// A tied parameter is listed under each of its names.
NamedTensors named_parameters(const torch::nn::Module& module);
/// The parameters and buffers themselves, where state_dict() gives views of them.
NamedTensors named_tensors(const torch::nn::Module& module);
bool is_training(const torch::nn::Module& module);
void set_training(torch::nn::Module& module, bool training);

/// A place in a tree of modules that only hold tensors and give them their names. The built-in
/// networks are plain functions of those tensors.
class Node {
 public:
  /// A new root.
  Node();

  /// Adds a child.
  Node operator/(const std::string& name) const;
  at::Tensor parameter(const std::string& name, const at::Tensor& initial) const;
  at::Tensor buffer(const std::string& name, const at::Tensor& initial) const;

  const std::shared_ptr<torch::nn::Module>& module() const { return module_; }
  bool training() const;

 private:
  std::shared_ptr<torch::nn::Module> module_;
};

}  // namespace allstep::trainer
