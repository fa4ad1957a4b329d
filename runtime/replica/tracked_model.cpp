#include "runtime/replica/tracked_model.h"

#include <c10/util/accumulate.h>

#include "common/hash.h"
#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/replica/model_sync.h"

namespace allstep::detail {
namespace {

/// Collective.
NamedTensors checked_parameters(const Group& group, const Model& model, const Call& call) {
  check_same_model(group, model, call);
  for (const auto& [name, tensor] : model.parameters) {
    if (tensor.layout() != at::kStrided || !tensor.is_leaf() || tensor.device() != group.device()) {
      throw Error(concat("at ", call.place(), ", the Replica's parameter ", name,
                         " must be a dense leaf tensor on ", group.device()));
    }
  }
  return distinct_parameters(model.parameters);
}

}  // namespace

TrackedModel::TrackedModel(const Group& group, Model model, const Call& call)
    : group_(group), model_(std::move(model)) {
  const NamedTensors distinct = checked_parameters(group, model_, call);
  broadcast_tensors(group, distinct, 0, call.as("initial weights"));
  broadcast_tensors(group, model_.buffers(), 0, call.as("initial buffers"));
  parameters_.follow(distinct);
  first_buffer_shapes_ = shapes_of(saved_buffers());
}

std::vector<std::pair<std::string, std::int64_t>> TrackedModel::sizes() const {
  std::vector<std::pair<std::string, std::int64_t>> sizes;
  sizes.reserve(parameters_.count());
  for (int index = 0; index < parameters_.count(); ++index) {
    sizes.emplace_back(parameters_.name(index), parameters_.tensor(index).numel());
  }
  for (const ParameterShard& shard : shards_of(model_)) {
    if (!shard.is_alias) sizes.emplace_back(shard.name, c10::multiply_integers(shard.place.sizes));
  }
  return sizes;
}

bool TrackedModel::has_changed() {
  if (auto changed = model_.changed_parameters()) changed_parameters_ = std::move(changed);
  return changed_parameters_ || !parameters_.are_unchanged();
}

std::vector<at::Tensor> TrackedModel::current_parameters() {
  has_changed();
  std::vector<at::Tensor> tensors;
  for (const auto& named : distinct_parameters(changed_parameters_.value_or(model_.parameters))) {
    tensors.push_back(named.second);
  }
  return tensors;
}

std::vector<int> TrackedModel::sync_parameters(const Call& call) {
  Model changed = model_;
  if (changed_parameters_) changed.parameters = *changed_parameters_;
  changed.buffers = Model().buffers;  // Buffers are compared when they are sent.
  std::vector<int> replaced = parameters_.follow(checked_parameters(group_, changed, call));
  model_.parameters = std::move(changed.parameters);
  changed_parameters_.reset();
  std::uint64_t names = 0;
  for (int index = 0; index < parameters_.count(); ++index) {
    names = stable_hash(parameters_.name(index), mix(names, index));
  }
  group_.barrier(call.as(concat("follow a change of the model to ", std::hex, names)));
  return replaced;
}

void TrackedModel::broadcast_new(const std::vector<int>& indices, const Call& call) const {
  std::vector<std::uint8_t> is_new(parameters_.count());
  for (const int index : indices) is_new[index] = 1;
  is_new = group_.state().reduce(std::move(is_new), ReduceOp::Min, call.as("new parameters"));
  NamedTensors added;
  for (const int index : indices) {
    if (is_new[index] != 0 && !parameters_.name(index).empty()) {
      added.emplace_back(parameters_.name(index), parameters_.tensor(index));
    }
  }
  broadcast_tensors(group_, added, 0, call.as("new parameters"));
}

NamedTensors TrackedModel::saved_buffers() const {
  NamedTensors tensors = model_.buffers();
  std::ranges::move(model_.local_tensors(), std::back_inserter(tensors));
  return tensors;
}

StateDict TrackedModel::state_dict(Scope scope) const {
  if (scope != Scope::Rollback) {
    return model_state_dict(group_, model_, saved_buffers(), scope, first_buffer_shapes_,
                            left_out_);
  }
  StateDict state;
  for (auto& [name, buffer] : saved_buffers()) state.tensors.push_back({std::move(name), buffer});
  return state;
}

void TrackedModel::load_state_dict(const StateSource& source, Scope scope) const {
  if (scope != Scope::Rollback) return load_model(model_, saved_buffers(), source);
  const NamedTensors buffers = saved_buffers();
  const std::map<std::string, at::Tensor> by_name(buffers.begin(), buffers.end());
  source.visit_tensors([&](const std::string& name, const at::Tensor& saved) {
    if (const auto found = by_name.find(name); found != by_name.end())
      assign_tensor(found->second, saved);
  });
}

}  // namespace allstep::detail
