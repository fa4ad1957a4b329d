#include <allstep/replica.h>

#include "common/text.h"
#include "runtime/step/replica_state.h"

namespace allstep {

Replica::Replica(const Group& group, detail::Model model, const ReplicaOptions& options,
                 const Call& call)
    : state_(std::make_shared<detail::ReplicaState>(group, std::move(model), options, call)) {}

Replica::~Replica() = default;

void Replica::begin_step(const std::vector<double>& weights, int micro_batches, const Call& call) {
  state_->begin_step(weights, micro_batches, call);
}

void Replica::backward(const at::Tensor& loss, double weight, const Call& call) {
  state_->backward({{loss, weight}}, call);
}

void Replica::backward(const std::vector<Term>& terms, const Call& call) {
  state_->backward(terms, call);
}

void Replica::skip(const Call& call) { state_->backward({}, call); }

at::Tensor Replica::clip_grad_norm(double max_norm, const Call& call) {
  state_->require_between_steps("clip_grad_norm()", call);
  if (!(max_norm > 0)) {
    throw Error(detail::concat("max_norm at ", call.place(), " must be positive, not ", max_norm));
  }
  return state_->gradients().clip(group(), max_norm, call.as("gradient norm"));
}

const Group& Replica::group() const { return state_->group(); }
std::int64_t Replica::steps() const { return state_->steps(); }
const StepResult& Replica::last_step() const { return state_->last_step(); }
double Replica::loss_scale() const { return state_->loss_scale(); }
at::Generator Replica::shared_generator() const { return state_->shared_generator(); }

void Replica::save_state(detail::StateWriter& writer) { state_->save(writer); }
void Replica::load_state(const detail::StateReader& reader) { state_->load(reader); }

}  // namespace allstep
