#include "runtime/elastic/replica_rollback.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

namespace allstep::detail {
namespace {

/// If a rank dies in the next so many calls of stop.requested() or save() after an update, the
/// error is held back, so that the loop reaches its commit().
constexpr int kPeerErrorsToDefer = 4;

/// The start of each tensor is enough to see that an update was made.
Fingerprints glance_at(const Parameters& parameters) {
  constexpr std::int64_t kParts = std::int64_t{1} << 40;
  return Fingerprints(parameters.tensors(), {.parts = kParts});
}

}  // namespace

ReplicaRollback::ReplicaRollback(ReplicaState& replica,
                                 std::function<void(const Call&)> before_update)
    : replica_(replica), comm_(replica.group.state()), before_update_(std::move(before_update)) {
  replica_.update.observe(this);
}

ReplicaRollback::~ReplicaRollback() { replica_.update.observe(nullptr); }

// A device goes on after NCCL is aborted, and its ranks may learn of that in different steps. So
// here the host waits, and no update is queued on a sum that may be void.
void ReplicaRollback::confirm_results() {
  const at::Device device = comm_.connection.device;
  if (device.is_cpu() || confirmed_calls_ == comm_.tensors().calls()) return;
  const c10::impl::VirtualGuardImpl streams(device.type());
  streams.synchronizeStream(streams.getStream(device));
  comm_.throw_if_failed();
  replica_.scaler.catch_up();
  confirmed_calls_ = comm_.tensors().calls();
}

void ReplicaRollback::before_update(bool first, const Call& call) {
  confirm_results();
  if (first) before_update_(call);
  confirmed_calls_ = comm_.tensors().calls();
  replica_.context.peer_errors_to_defer = kPeerErrorsToDefer;
}

void ReplicaRollback::set_point() {
  point_.steps = replica_.steps;
  point_.updates = replica_.update.count();
  point_.weights = glance_at(replica_.model.parameters());
}

bool ReplicaRollback::has_other_weights() {
  return updates_since_point() != 0 ||
         point_.weights.of_all() != glance_at(replica_.model.parameters()).of_all();
}

bool ReplicaRollback::has_taken_one_step() const {
  return steps_since_point() == 1 && !replica_.has_begun_another;
}

bool ReplicaRollback::has_unapplied_gradients() const {
  return replica_.update.is_announced() && !replica_.update.is_applied() &&
         steps_since_point() > 0 &&
         std::ranges::any_of(replica_.model.parameters().tensors(),
                             [](const at::Tensor& tensor) { return tensor.grad().defined(); });
}

void ReplicaRollback::abandon_step() {
  replica_.drop_step();
  replica_.reducer.abandon();
  replica_.generation.reset();
}

Value ReplicaRollback::plan_for_peers() const {
  return Dict{{"buckets", replica_.reducer.order().save()},
              {"has_updated", replica_.update.has_happened()}};
}

void ReplicaRollback::on_reconfigure(const Value& plan, const Call& call) {
  Reducer& reducer = replica_.reducer;
  abandon_step();
  reducer.gradients().discard();
  reducer.gradients().set_exchange(nullptr);
  replica_.scaler.on_reconfigure();
  replica_.check.on_reconfigure();
  replica_.norms.follow(/*after_forward=*/false, call);
  if (replica_.group.any(replica_.model_has_changed(), call.as("look at the model"))) {
    replica_.sync_parameters(call);
  }
  reducer.order().load(plan["buckets"]);
  reducer.order().follow_parameters(call);  // Also cuts the buckets for the new number of ranks.
  reducer.rebuild(/*sharded=*/false, call);
  replica_.update.on_reconfigure(plan["has_updated"].as<bool>());
  replica_.graph_collectives_seen = replica_.context.graph_collectives.run;
  replica_.generation = comm_.connection.generation;
  confirmed_calls_ = comm_.tensors().calls();
}

}  // namespace allstep::detail
