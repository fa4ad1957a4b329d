#include "trainer/tasks/mirror.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/module.h>

#include <map>
#include <mutex>

namespace allstep::trainer {
namespace {

class Mirror : public torch::nn::Module {
 public:
  explicit Mirror(Original original) : original_(std::move(original)) {}

  const Original& original() const { return original_; }

  void train(bool on) override {
    Module::train(on);
    original_.set_training(on);
  }

  void reflect(NamedTensors parameters, NamedTensors buffers) {
    all_parameters_ = std::move(parameters);
    all_buffers_ = std::move(buffers);

    Module empty;
    empty.train(is_training());
    Module::operator=(empty);
    std::map<std::string, Module*> owners{{"", this}};
    for (const auto& [name, tensor] : all_parameters_)
      owner_of(name, owners).register_parameter(leaf_of(name), tensor, tensor.requires_grad());
    for (const auto& [name, tensor] : all_buffers_)
      owner_of(name, owners).register_buffer(leaf_of(name), tensor);
  }

  detail::Model for_replica() {
    original_.join_replica();
    return {.parameters = all_parameters_, .buffers = [this] { return all_buffers_; }};
  }

 private:
  static std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

  static Module& owner_of(const std::string& name, std::map<std::string, Module*>& owners) {
    const std::size_t dot = name.rfind('.');
    const std::string path = dot == std::string::npos ? "" : name.substr(0, dot);
    Module*& owner = owners[path];
    if (!owner)
      owner =
          owner_of(path, owners).register_module(leaf_of(path), std::make_shared<Module>()).get();
    return *owner;
  }

  Original original_;
  NamedTensors all_parameters_;
  NamedTensors all_buffers_;
};

}  // namespace

std::shared_ptr<torch::nn::Module> make_mirror(Original original) {
  return std::make_shared<Mirror>(std::move(original));
}

void reflect(torch::nn::Module& mirror, NamedTensors parameters, NamedTensors buffers) {
  dynamic_cast<Mirror&>(mirror).reflect(std::move(parameters), std::move(buffers));
}

std::uint32_t peek_at_random_stream() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->engine()();
}

detail::Model for_replica(torch::nn::Module& module, at::Device device) {
  auto* mirror = dynamic_cast<Mirror*>(&module);
  return mirror ? mirror->for_replica() : detail::model_on(module, device);
}

void track_other_state(const torch::nn::Module& module, Checkpoints& checkpoints) {
  const auto* mirror = dynamic_cast<const Mirror*>(&module);
  if (!mirror || !mirror->original().save) return;
  checkpoints.track("extra_state", mirror->original().save, mirror->original().restore);
}

}  // namespace allstep::trainer
