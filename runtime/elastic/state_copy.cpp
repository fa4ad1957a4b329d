#include "runtime/elastic/state_copy.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_copy.h>

#include "common/text.h"
#include "runtime/base/change_tensors.h"

namespace allstep::detail {

Value StateCopy::as_value(const StateDict& state) {
  const auto as_dict = [](const std::vector<StateEntry>& entries) {
    Dict dict;
    for (const StateEntry& entry : entries) {
      if (entry.placement == Placement::Sharded || entry.placement == Placement::PerRank) {
        throw Error(entry.key + " is divided among the ranks, so one of them cannot pass it on");
      }
      dict.emplace_back(entry.key, entry.value);
    }
    return dict;
  };
  return Tuple{as_dict(state.fields), as_dict(state.tensors)};
}

StateCopy::StateCopy(const Value& state, std::int64_t step) : step_(step) {
  for (const auto& [key, value] : state[std::size_t{0}].as<Dict>()) fields_[key] = value;
  for (const auto& [key, value] : state[1].as<Dict>()) tensors_[key] = value.as<at::Tensor>();
}

StateCopy::StateCopy(std::vector<Value> of_ranks, std::optional<int> rank, std::int64_t step)
    : step_(step), of_ranks_(std::move(of_ranks)), rank_(rank) {}

void StateCopy::copy(StateDict state, std::int64_t step) {
  step_ = step;
  undo_ = std::move(state.undo);
  fields_.clear();
  for (const StateEntry& field : state.fields)
    fields_[field.key] = cloned(field.value, /*to_cpu=*/false);
  if (state.tensors.empty()) return tensors_.clear();

  const c10::InferenceMode ordinary(false);
  const at::NoGradGuard no_grad;
  auto old = std::exchange(tensors_, {});
  // One launch copies all tensors of a type.
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> batches;
  for (const StateEntry& entry : state.tensors) {
    const auto& tensor = entry.value.as<at::Tensor>();
    auto copy = old.extract(entry.key);
    if (!copy || tensor.layout() != at::kStrided ||
        !copy.mapped().options().type_equal(tensor.options()) ||
        copy.mapped().sizes() != tensor.sizes()) {
      tensors_[entry.key] = tensor.detach().clone();
      continue;
    }
    auto& [targets, sources] = batches[tensor.scalar_type()];
    targets.push_back(tensors_.insert(std::move(copy)).position->second);
    sources.push_back(tensor);
  }
  for (const auto& [type, batch] : batches) at::_foreach_copy_(batch.first, batch.second);
}

void StateCopy::load_into(Stateful& object, Scope scope) const {
  object.load_state_dict(*this, scope);
  if (undo_) undo_();
}

Value StateCopy::get(const std::string& field) const {
  if (!has(field)) throw Error("the job's state has no " + field);
  return cloned(fields_.at(field), /*to_cpu=*/true);
}

std::optional<Value> StateCopy::own(const std::string& field) const {
  return rank_ ? std::optional(of_ranks_[*rank_][field]) : std::nullopt;
}

std::vector<Value> StateCopy::of_all_ranks(const std::string& field) const {
  std::vector<Value> values;
  values.reserve(of_ranks_.size());
  for (const Value& fields : of_ranks_) values.push_back(fields[field]);
  return values;
}

std::vector<std::string> StateCopy::tensor_names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) names.push_back(name);
  return names;
}

at::Tensor StateCopy::tensor(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) throw Error("the job's state has no tensor " + name);
  return found->second.detach().cpu();
}

}  // namespace allstep::detail
