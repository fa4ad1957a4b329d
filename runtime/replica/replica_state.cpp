#include "runtime/replica/replica_state.h"

#include "collectives/diagnosis.h"
#include "common/text.h"
#include "runtime/data/samplers_in_use.h"
#include "runtime/replica/model_sync.h"
#include "runtime/replica/step.h"
#include "runtime/replica/verified_step.h"

namespace allstep::detail {

ReplicaState::ReplicaState(Group group, Model module, const ReplicaOptions& options,
                           const Call& call)
    : group(std::move(group)),
      options(options),
      context(TrainingContext::of(this->group.state())),
      number(++context.replicas_made),
      scaler(this->group, options),
      model(this->group, std::move(module), call),
      norms(this->group, model.module(), number, options.batch_norm, call),
      rng(this->group, options, model.sizes(), call),
      reducer(
          this->group.state(), model.parameters(),
          expected_sparse(model.module(), model.parameters()), options, model.module().raise,
          [this] {
            update.notice_local_gradient();
            check.notice_local_pass();
          },
          call),
      check(this->group, model, reducer.order(), options.verify_replicas),
      update(*this),
      generation(this->group.state().connection.generation) {
  SamplersInUse::of(this->group.state()).expect_steps();
  verify_new_replica(*this);
}

ReplicaState::~ReplicaState() = default;

void ReplicaState::drop_step() {
  step.reset();
  if (model.sharded() != nullptr) model.sharded()->drop_step(/*clears_grad=*/false);
}

void ReplicaState::require_membership(const Call& call) const {
  const Comm& comm = group.state();
  if (!comm.is_elastic()) return;
  if (comm.is_joining()) {
    throw Error(concat("this process was started to join a running job, but takes a step at ",
                       call.place(), " before Checkpoints' run(): put all steps into run()"));
  }
  if (!generation) {
    throw Error(
        concat("the Replica at ", call.place(), " has lost its ranks, and run() has ended"));
  }
  if (generation != comm.connection.generation) {
    throw Error(concat("the ranks have changed, and the Replica at ", call.place(),
                       " has not: track it in the Checkpoints whose run() this is"));
  }
}

void ReplicaState::start_step(std::optional<Declaration> declaration, const Call& call) {
  require_membership(call);
  has_begun_another = true;
  step = std::make_unique<Step>(*this, std::move(declaration));
}

void ReplicaState::advance(const std::function<void()>& part, const Call& call) {
  try {
    part();
  } catch (...) {
    drop_step();
    throw;
  }
  if (step->is_complete()) finish_step(call);
}

void ReplicaState::begin_step(Declaration declaration, const Call& call) {
  require_between_steps("begin_step()", call);
  group.state().refuse_capture(call);
  start_step(std::move(declaration), call);
  advance([&] { step->begin(call); }, call);
}

void ReplicaState::backward(const MicroBatch& micro_batch, const Call& call) {
  group.state().refuse_capture(call);
  verify_micro_batch(micro_batch);
  if (!step) start_step(std::nullopt, call);
  advance([&] { step->backward(micro_batch, call); }, call);
}

// The replica is between steps before the step commits, since a hook may then run an optimizer.
void ReplicaState::finish_step(const Call& call) {
  try {
    if (step) std::exchange(step, nullptr)->finish(call);
  } catch (...) {
    drop_step();
    throw;
  }
}

void ReplicaState::require_between_steps(const char* action, const Call& call) const {
  if (!step) return;
  throw Error(concat(action, " at ", call.place(), " comes within a step: rank ",
                     group.state().global_rank(group.rank()), " has run ", step->progress()));
}

bool ReplicaState::model_has_changed() {
  return model.has_changed() || reducer.order().lacks_trainable();
}

std::vector<int> ReplicaState::sync_parameters(const Call& call) {
  std::vector<int> replaced = model.sync_parameters(call);
  reducer.order().follow_parameters(call);
  check.start_over();
  return replaced;
}

void ReplicaState::sync_model(const Call& call) {
  if (!group.any(model_has_changed(), call.as("look at the model"))) return;
  norms.follow(/*after_forward=*/false, call);
  model.broadcast_new(sync_parameters(call), call);
  lay_out({}, call);
}

void ReplicaState::lay_out(const std::vector<int>& also, const Call& call) {
  reducer.order().include(also);
  reducer.rebuild(update.optimizer().sharded, call);
}

StateDict ReplicaState::state_dict(Scope scope) {
  const Call call = Call();
  require_between_steps("saving a checkpoint", call);
  if (scope == Scope::Checkpoint) {
    scaler.catch_up();
    sync_model(call);
    check.verify(ConsistencyCheck::Moment::Save, call);
  }
  StateDict state = model.state_dict(scope);
  state.fields.push_back({"steps", steps});
  state.fields.push_back(
      {"loss_scaling", scope == Scope::Checkpoint ? scaler.save() : scaler.save_all()});
  if (scope == Scope::Rollback) {
    state.undo = [this, result = last_step, undo_streams = rng.keep()] {
      last_step = result;
      undo_streams();
    };
    return state;
  }
  rng.add_to(state, scope);
  state.fields.push_back({"batch_norm", norms.mode_name()});
  if (scope == Scope::Checkpoint) state.fields.push_back({"buckets", reducer.order().save()});
  return state;
}

void ReplicaState::load_state_dict(const StateSource& source, Scope scope) {
  require_between_steps("resuming", {});
  if (scope == Scope::Checkpoint) sync_model({});
  model.load_state_dict(source, scope);
  steps = source.get("steps").as<std::int64_t>();
  scaler.load(source.get("loss_scaling"));
  if (scope == Scope::Rollback) return;
  reducer.gradients().discard();
  if (model.sharded() != nullptr) model.sharded()->drop_step(/*clears_grad=*/true);
  norms.resume(source.has("batch_norm") ? source.get("batch_norm").as<std::string>() : "local");
  if (scope == Scope::Checkpoint) {
    norms.follow(/*after_forward=*/false, {});
    reducer.order().load(source.get("buckets"));
    lay_out({}, {});
  }
  check.start_over();
  check.forget_writes();
  rng.load(source, scope, steps);
}

void ReplicaState::continue_at(std::int64_t steps_done) {
  require_between_steps("resuming", {});
  steps = steps_done;
  rng.end_step(steps, /*any_rank_has_drawn=*/true);
}

LastStep& ReplicaState::read_last_step() {
  if (scaler.skips()) scaler.catch_up();
  last_step.non_finite_ranks = scaler.last_ranks();
  return last_step;
}

Call ReplicaState::labelled(const Call& call, const char* what) const {
  return call.as(number == 1 ? what : concat(what, ", replica ", number));
}

void ReplicaState::warn_once(const char* topic, const std::function<std::string()>& message) {
  if (warned_.insert(topic).second && group.rank() == 0) warn(message());
}

}  // namespace allstep::detail
