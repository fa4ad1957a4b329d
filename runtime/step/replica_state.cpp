// Making a replica, following its model, and saving it.

#include "runtime/step/replica_state.h"

#include <algorithm>
#include <cmath>

#include "collectives/diagnosis.h"
#include "common/hash.h"
#include "common/text.h"
#include "runtime/checkpoint/model_state.h"
#include "runtime/step/model_sync.h"

namespace allstep::detail {
namespace {

std::size_t bucket_bytes_of(const ReplicaOptions& options) {
  if (!(options.bucket_mb >= 0)) throw Error("bucket_mb must be a positive number");
  return static_cast<std::size_t>(std::ceil(std::min(options.bucket_mb, 1e9) * (1 << 20)));
}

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

/// Collective.
NamedTensors initial_parameters(const Group& group, const Model& model, Parameters& parameters,
                                const Call& call) {
  NamedTensors distinct = checked_parameters(group, model, call);
  broadcast_tensors(group, distinct, 0, call.as("initial weights"));
  broadcast_tensors(group, model.buffers(), 0, call.as("initial buffers"));
  parameters.follow(distinct);
  return distinct;
}

}  // namespace

ReplicaState::ReplicaState(Group group, Model model, const ReplicaOptions& options,
                           const Call& call)
    : group_(std::move(group)),
      model_(std::move(model)),
      options_(options),
      number_(++group_.state().replicas_made),
      guard_(group_, options),
      random_(group_, options, initial_parameters(group_, model_, parameters_, call), call),
      order_(group_.state(), parameters_, bucket_bytes_of(options)),
      gradients_(group_.state(), parameters_, model_.raise),
      check_(group_, parameters_, options.verify_replicas) {
  order_.follow_parameters(call);
  make_exchange(/*sharded=*/false, call);
  check_.start_over();
  check_.forget_writes();
  make_reducer();
}

void ReplicaState::make_reducer() {
  reducer_ = std::make_unique<Reducer>(group_.state(), parameters_, gradients_, [this] {
    plain_backward_ = true;
    check_.notice_local_pass();
  });
  // An accumulator keeps the stream on which it was made, so a device's is left to forward.
  if (group_.device().is_cpu()) reducer_->watch_parameters();
}

Call ReplicaState::labelled(const Call& call, const char* what) const {
  return call.as(number_ == 1 ? what : concat(what, ", replica ", number_));
}

void ReplicaState::warn_once(bool& warned, const std::function<std::string()>& message) const {
  if (!std::exchange(warned, true) && group_.rank() == 0) warn(message());
}

const StepResult& ReplicaState::last_step() {
  if (guard_.skips()) guard_.catch_up();
  last_step_.non_finite_ranks = guard_.last_ranks();
  return last_step_;
}

bool ReplicaState::model_has_changed() {
  if (auto changed = model_.changed_parameters()) changed_parameters_ = std::move(changed);
  return changed_parameters_ || !parameters_.are_unchanged() || order_.lacks_trainable();
}

std::vector<at::Tensor> ReplicaState::current_parameters() {
  model_has_changed();
  std::vector<at::Tensor> tensors;
  for (const auto& named : distinct_parameters(changed_parameters_.value_or(model_.parameters))) {
    tensors.push_back(named.second);
  }
  return tensors;
}

std::vector<int> ReplicaState::take_changed_model(const Call& call) {
  Model changed = model_;
  if (changed_parameters_) changed.parameters = *changed_parameters_;
  changed.buffers = Model().buffers;  // They are compared when they are sent.
  std::vector<int> others = parameters_.follow(checked_parameters(group_, changed, call));
  model_.parameters = std::move(changed.parameters);
  changed_parameters_.reset();

  std::uint64_t names = 0;
  for (int index = 0; index < parameters_.count(); ++index) {
    names = stable_hash(parameters_.name(index), mix(names, index));
  }
  group_.barrier(call.as(concat("follow a change of the model to ", std::hex, names)));
  order_.follow_parameters(call);
  check_.start_over();
  steps_with_this_model_ = 0;
  return others;
}

void ReplicaState::follow_model(const Call& call) {
  if (!group_.any(model_has_changed(), call.as("look at the model"))) return;
  const std::vector<int> others = take_changed_model(call);
  std::vector<std::uint8_t> is_new(parameters_.count());
  for (const int index : others) is_new[index] = 1;
  is_new = group_.state().reduce(std::move(is_new), ReduceOp::Min, call.as("new parameters"));
  NamedTensors added;
  for (const int index : others) {
    if (is_new[index] != 0 && !parameters_.name(index).empty()) {
      added.emplace_back(parameters_.name(index), parameters_.tensor(index));
    }
  }
  broadcast_tensors(group_, added, 0, call.as("new parameters"));
  lay_out({}, call);
}

void ReplicaState::make_exchange(bool sharded, const Call& call) {
  const std::shared_ptr<Exchange>& now = gradients_.shared_exchange();
  if (now && now->block().shared_layout() == order_.layout() && now->sharded() == sharded) return;
  gradients_.set_exchange(nullptr);  // Frees the old buckets before there are new ones.
  gradients_.set_exchange(
      Exchange::make(group_.state(), order_.layout(), sharded, options_.wire, call));
}

void ReplicaState::lay_out(const std::vector<int>& also, const Call& call) {
  order_.include(also);
  make_exchange(updater_.sharded, call);
}

bool ReplicaState::updater_has_all() const {
  for (int index = 0; index < parameters_.count(); ++index) {
    const bool has = index < std::ssize(updater_.groups) && updater_.groups[index] >= 0;
    if (!has && parameters_.tensor(index).requires_grad()) return false;
  }
  return updater_.identity != nullptr;
}

void ReplicaState::save(StateWriter& writer) {
  require_between_steps("saving a checkpoint", {});
  const Call call = Call();
  if (!writer.is_in_memory()) {
    guard_.catch_up();
    follow_model(call);
    check_.confirm(ReplicaCheck::Moment::Save, call);
  }
  save_model(model_.parameters, model_.buffers(), writer, first_buffer_shapes_, left_out_);
  random_.save(writer);
  writer.value("steps", steps_);
  writer.value("buckets", order_.save());
  writer.value("loss_scaling", writer.is_in_memory() ? guard_.save_all() : guard_.save());
}

void ReplicaState::load(const StateReader& reader) {
  require_between_steps("resuming", {});
  if (!reader.is_in_memory()) follow_model({});
  load_model(model_.parameters, model_.buffers(), reader);
  gradients_.discard();
  steps_ = reader.value("steps").as<std::int64_t>();
  if (!reader.is_in_memory()) {
    order_.load(reader.value("buckets"));
    lay_out({}, {});
  }
  guard_.load(reader.value("loss_scaling"));
  check_.start_over();
  check_.forget_writes();
  random_.load(reader, steps_);
}

void ReplicaState::continue_at(std::int64_t steps) {
  require_between_steps("resuming", {});
  steps_ = steps;
  random_.start(steps_, 0);
}

}  // namespace allstep::detail
