#include "trainer/tasks/python_module_proxy.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/module.h>

#include <map>
#include <mutex>

#include "runtime/api/internal.h"

namespace allstep::trainer {
namespace {

class PythonModuleProxy : public torch::nn::Module {
 public:
  explicit PythonModuleProxy(Callbacks callbacks) : callbacks_(std::move(callbacks)) {}

  const Callbacks& callbacks() const { return callbacks_; }

  void train(bool on) override {
    Module::train(on);
    callbacks_.set_training(on);
  }

  void refresh(NamedTensors parameters, NamedTensors buffers) {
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
    callbacks_.join_replica();
    return {.parameters = all_parameters_,
            .buffers = [this] { return all_buffers_; },
            .sync_layers = callbacks_.sync_layers};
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

  Callbacks callbacks_;
  NamedTensors all_parameters_;
  NamedTensors all_buffers_;
};

}  // namespace

std::shared_ptr<torch::nn::Module> make_proxy(Callbacks callbacks) {
  return std::make_shared<PythonModuleProxy>(std::move(callbacks));
}

void refresh(torch::nn::Module& proxy, NamedTensors parameters, NamedTensors buffers) {
  dynamic_cast<PythonModuleProxy&>(proxy).refresh(std::move(parameters), std::move(buffers));
}

std::uint32_t peek_at_random_stream() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->engine()();
}

detail::Model for_replica(torch::nn::Module& module, at::Device device) {
  auto* proxy = dynamic_cast<PythonModuleProxy*>(&module);
  return proxy ? proxy->for_replica() : detail::model_on(module, device);
}

bool has_batch_norm(const torch::nn::Module& module) {
  const auto* proxy = dynamic_cast<const PythonModuleProxy*>(&module);
  return proxy ? proxy->callbacks().has_batch_norm : detail::has_batch_norm(module);
}

void track_other_state(const torch::nn::Module& module, Checkpoints& checkpoints) {
  const auto* proxy = dynamic_cast<const PythonModuleProxy*>(&module);
  if (!proxy || !proxy->callbacks().save) return;
  checkpoints.track("extra_state", proxy->callbacks().save, proxy->callbacks().restore);
}

Exporter exporter_of(const torch::nn::Module& module) {
  const auto* proxy = dynamic_cast<const PythonModuleProxy*>(&module);
  return proxy ? proxy->callbacks().exporter : nullptr;
}

}  // namespace allstep::trainer
