#include "runtime/reducer/parameters.h"

#include <ATen/ops/empty.h>

namespace allstep::detail {

std::optional<int> Parameters::find(const at::Tensor& tensor) const {
  const auto found = indices_.find(tensor.unsafeGetTensorImpl());
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

std::unordered_map<std::string, int> Parameters::by_name() const {
  std::unordered_map<std::string, int> indices;
  for (int index = 0; index < count(); ++index) indices[names_[index]] = index;
  return indices;
}

bool Parameters::is_unchanged(int index) const {
  const at::Tensor& now = tensors_[index];
  const Shape& shape = shapes_[index];
  return now.scalar_type() == shape.type && now.sizes() == shape.sizes &&
         now.strides() == shape.strides && now.device() == devices_[index];
}

bool Parameters::are_unchanged() const {
  for (int index = 0; index < count(); ++index) {
    if (!is_unchanged(index)) return false;
  }
  return true;
}

std::vector<int> Parameters::follow(const NamedTensors& current) {
  NamedTensors next(count());
  for (const auto& named : current) {
    if (const auto index = find(named.second)) next[*index] = named;
  }
  const auto old_names = by_name();
  for (const auto& named : current) {
    if (find(named.second)) continue;
    const auto old = old_names.find(named.first);
    const bool replaces = old != old_names.end() && !next[old->second].second.defined();
    (replaces ? next[old->second] : next.emplace_back()) = named;
  }

  std::vector<int> others;
  Parameters followed;
  for (auto& [name, tensor] : next) {
    const int index = followed.count();
    if (!tensor.defined()) tensor = at::empty({0}, at::kFloat);
    if (index >= count() || !tensor.is_same(tensors_[index])) others.push_back(index);
    followed.names_.push_back(name);
    followed.tensors_.push_back(tensor);
    followed.shapes_.push_back(
        {tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec(), tensor.numel()});
    followed.devices_.push_back(tensor.device());
    followed.indices_[tensor.unsafeGetTensorImpl()] = index;
  }
  *this = std::move(followed);
  return others;
}

}  // namespace allstep::detail
