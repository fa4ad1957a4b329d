#include <allstep/replica.h>

#include "runtime/replica/replica_state.h"

namespace allstep {

Replica::Replica(const Group& group, detail::Model model, const ReplicaOptions& options,
                 const Call& call)
    : state_(std::make_shared<detail::ReplicaState>(group, std::move(model), options, call)) {}

Replica::~Replica() = default;

void Replica::begin_step(const std::vector<double>& weights, int micro_batches, const Call& call) {
  state_->begin_step({weights, micro_batches}, call);
}

void Replica::begin_step_without_weights(int micro_batches, const Call& call) {
  state_->begin_step({std::nullopt, micro_batches}, call);
}

void Replica::backward(const at::Tensor& loss, const Call& call) {
  state_->backward(detail::micro_batch_of(loss), call);
}

void Replica::backward(const NamedTensors& losses, const Call& call) {
  state_->backward(detail::micro_batch_of(losses), call);
}

void Replica::backward(const at::Tensor& loss, double weight, const Call& call) {
  state_->backward({.losses = {{loss, weight}}}, call);
}

void Replica::backward(const std::vector<Term>& terms, const Call& call) {
  state_->backward(detail::micro_batch_of(terms), call);
}

void Replica::backward_retaining_graph(const at::Tensor& loss, const Call& call) {
  detail::MicroBatch micro_batch = detail::micro_batch_of(loss);
  micro_batch.retain_graph = true;
  state_->backward(micro_batch, call);
}

void Replica::backward_retaining_graph(const std::vector<Term>& terms, const Call& call) {
  detail::MicroBatch micro_batch = detail::micro_batch_of(terms);
  micro_batch.retain_graph = true;
  state_->backward(micro_batch, call);
}

void Replica::skip(const Call& call) { state_->backward({}, call); }

at::Tensor Replica::clip_grad_norm(double max_norm, const Call& call) {
  return state_->update.clip(max_norm, call);
}

const Group& Replica::group() const { return state_->group; }
std::int64_t Replica::steps() const { return state_->steps; }
const StepResult& Replica::last_step() const {
  detail::LastStep& step = state_->read_last_step();
  step.fetch_weights();
  return step;
}

at::Generator Replica::shared_generator() const { return state_->rng.shared_generator(); }

double Replica::loss_scale() const {
  state_->read_last_step();
  return state_->scaler.loss_scale();
}

std::int64_t Replica::skipped_steps() const {
  state_->read_last_step();
  return state_->scaler.skipped_steps();
}

detail::StateDict Replica::state_dict(detail::Scope scope) { return state_->state_dict(scope); }

void Replica::load_state_dict(const detail::StateSource& source, detail::Scope scope) {
  state_->load_state_dict(source, scope);
}

}  // namespace allstep
