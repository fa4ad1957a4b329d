#include "runtime/checkpoint/model_state.h"

#include <set>

#include "common/text.h"

namespace allstep::detail {

void save_model(const NamedTensors& parameters, const NamedTensors& buffers, StateWriter& writer) {
  for (const auto& [name, tensor] : parameters) writer.tensor(name, tensor);
  for (const auto& [name, tensor] : buffers) writer.tensor(name, tensor);
}

void load_model(const NamedTensors& parameters, const NamedTensors& buffers,
                const StateReader& reader) {
  const std::vector<std::string> names = reader.tensor_names();
  std::set<std::string> unused(names.begin(), names.end());
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  for (const NamedTensors* tensors : {&parameters, &buffers}) {
    for (const auto& [name, tensor] : *tensors) {
      if (unused.erase(name) == 0) throw Error(concat("the checkpoint's model has no ", name));
      const at::Tensor saved = reader.tensor(name);
      if (saved.sizes() != tensor.sizes() || saved.scalar_type() != tensor.scalar_type()) {
        throw Error(concat(name, " is ", saved.scalar_type(), saved.sizes(),
                           " in the checkpoint, but ", tensor.scalar_type(), tensor.sizes(),
                           " in the model"));
      }
      copies.emplace_back(tensor, saved);
    }
  }
  if (!unused.empty()) throw Error(concat("the model lacks the checkpoint's ", *unused.begin()));
  for (const auto& [tensor, saved] : copies) tensor.detach().copy_(saved);
}

}  // namespace allstep::detail
