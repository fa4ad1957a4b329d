// A replica's part in outliving a rank: it goes back to a mark, and on with another connection.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_copy.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <map>
#include <utility>

#include "common/text.h"
#include "runtime/checkpoint/model_state.h"
#include "runtime/step/replica_state.h"

namespace allstep::detail {
namespace {

/// The start of each tensor is enough to see that an update was made.
Fingerprints glance_at(const Parameters& parameters) {
  constexpr std::int64_t kParts = std::int64_t{1} << 40;
  return Fingerprints(parameters.tensors(), {.parts = kParts});
}

/// Uses the memory of the last `copies` again, in one call for each type.
void copy_buffers(const NamedTensors& buffers, NamedTensors& copies) {
  const c10::InferenceMode ordinary(false);
  const at::NoGradGuard no_grad;
  copies.resize(buffers.size());
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> batches;
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    const auto& [name, buffer] = buffers[index];
    const at::Tensor& copy = copies[index].second;
    if (copies[index].first != name || buffer.layout() != at::kStrided ||
        !copy.options().type_equal(buffer.options()) || copy.sizes() != buffer.sizes()) {
      copies[index] = {name, buffer.detach().clone()};
      continue;
    }
    auto& [targets, sources] = batches[buffer.scalar_type()];
    targets.push_back(copy);
    sources.push_back(buffer);
  }
  for (const auto& [type, batch] : batches) at::_foreach_copy_(batch.first, batch.second);
}

}  // namespace

void ReplicaState::start_recovering(std::function<void(const Call&)> before_update) {
  before_update_ = std::move(before_update);
}

void ReplicaState::stop_recovering() {
  before_update_ = nullptr;
  mark_.reset();
}

void ReplicaState::require_membership(const Call& call) const {
  const GroupState& group = group_.state();
  if (!group.is_elastic()) return;
  if (group.is_joining()) {
    throw Error(concat("this process was started to join a running job, but takes a step at ",
                       call.place(), " before Checkpoints' run(): put all steps into run()"));
  }
  if (!reducer_) {
    throw Error(
        concat("the Replica at ", call.place(), " has lost its ranks, and run() has ended"));
  }
  if (generation_ != group.connection.generation) {
    throw Error(concat("the ranks have changed, and the Replica at ", call.place(),
                       " has not: track it in the Checkpoints whose run() this is"));
  }
}

// A device goes on after NCCL is aborted, and its ranks may learn of that in different steps. So
// here the host waits, and no update is queued on a sum that may be void.
void ReplicaState::confirm_results() {
  GroupState& group = group_.state();
  if (!before_update_ || group_.device().is_cpu()) return;
  if (confirmed_calls_ == group.tensors().calls()) return;
  const c10::impl::VirtualGuardImpl device(group_.device().type());
  device.synchronizeStream(device.getStream(group_.device()));
  group.throw_if_failed();
  guard_.catch_up();
  confirmed_calls_ = group.tensors().calls();
}

void ReplicaState::prepare_for_update(const Call& call) {
  if (!before_update_) return;
  confirm_results();
  if (!updated_) before_update_(call);
  confirmed_calls_ = group_.state().tensors().calls();
  // A loss that stop.requested() or save() meets can wait for the commit, which is near.
  group_.state().losses_to_defer = 4;
}

void ReplicaState::mark() {
  if (!mark_) mark_.emplace(Mark{.weights = Fingerprints({})});
  mark_->steps = steps_;
  mark_->guard = guard_.save_all();
  mark_->last_step = last_step_;
  mark_->weights = glance_at(parameters_);
  mark_->updated = mark_->began_another = false;
  copy_buffers(model_.buffers(), mark_->buffers);
  random_.mark();
}

void ReplicaState::rewind() {
  const std::map<std::string, at::Tensor> marked(mark_->buffers.begin(), mark_->buffers.end());
  for (const auto& [name, buffer] : model_.buffers()) {
    if (const auto found = marked.find(name); found != marked.end()) {
      assign_tensor(buffer, found->second);
    }
  }
  steps_ = mark_->steps;
  guard_.load(mark_->guard);
  last_step_ = mark_->last_step;
  random_.rewind();
}

bool ReplicaState::has_other_weights() {
  return mark_->updated || mark_->weights.of_all() != glance_at(parameters_).of_all();
}

bool ReplicaState::has_taken_one_step() const {
  return steps_since_mark() == 1 && !mark_->began_another;
}

bool ReplicaState::has_unapplied_gradients() const {
  return hears_of_updates() && !updated_ && steps_since_mark() > 0 &&
         std::ranges::any_of(parameters_.tensors(),
                             [](const at::Tensor& tensor) { return tensor.grad().defined(); });
}

void ReplicaState::abandon_step() {
  step_.reset();
  reducer_.reset();
}

Value ReplicaState::plan_for_peers() const {
  return Dict{{"buckets", order_.save()}, {"knows_updates", knows_updates_}};
}

void ReplicaState::follow_group(const Value& plan, const Call& call) {
  abandon_step();
  gradients_.discard();
  gradients_.set_exchange(nullptr);
  guard_.follow_group();
  check_.follow_group();
  if (group_.any(model_has_changed(), call.as("look at the model"))) take_changed_model(call);
  order_.load(plan["buckets"]);
  order_.follow_parameters(call);  // Also cuts the buckets for the new number of ranks.
  make_exchange(/*sharded=*/false, call);
  make_reducer();

  GroupState& group = group_.state();
  generation_ = group.connection.generation;
  graph_collectives_seen_ = group.graph_collectives_run;
  confirmed_calls_ = group.tensors().calls();
  knows_updates_ = plan["knows_updates"].as<bool>();
  updated_ = true;
  plain_backward_ = false;
}

}  // namespace allstep::detail
