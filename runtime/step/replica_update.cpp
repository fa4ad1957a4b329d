// What happens to the gradients between a step and the next: edits, clipping, and the update.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/fmax.h>
#include <ATen/ops/ones.h>
#include <allstep/trace.h>

#include <algorithm>

#include "common/hash.h"
#include "common/text.h"
#include "runtime/step/ballot.h"
#include "runtime/step/replica_state.h"

namespace allstep::detail {
namespace {

bool is_edited(const Held& held) {
  return held.defined && (held.extra.defined() || !held.in_bucket);
}

}  // namespace

ReplicaState::Ready ReplicaState::settle(const Settings* update, bool after_step,
                                         const Call& call) {
  std::vector<Held> held = gradients_.inspect();
  Ready ready;
  std::uint64_t defined = 0;
  for (int index = 0; index < parameters_.count(); ++index) {
    if (!exchange().layout().has(index)) held[index] = {};
    if (!held[index].defined) continue;
    if (held[index].is_partial || (!after_step && held[index].claim.defined())) {
      throw Error(concat("at ", call.place(), ", the gradient of ", parameters_.name(index),
                         " is this rank's alone: call the backward() of its own replica, and not "
                         "the loss's or another replica's"));
    }
    const at::Tensor& parameter = parameters_.tensor(index);
    const Shape& shape = exchange().layout().shape(index);
    if (parameter.scalar_type() != shape.type || parameter.sizes() != shape.sizes ||
        parameter.device() != group_.device()) {
      throw Error(concat("at ", call.place(), ", parameter ", parameters_.name(index),
                         " has another type, shape or device than in backward: change the model "
                         "after the update"));
    }
    ready.present.push_back(index);
    defined = mix(defined, index);
  }

  bool edited = std::ranges::any_of(held, is_edited);
  bool suspected = update != nullptr && check_.suspected_for();
  if (exchange().sharded()) {
    // The update will mix the ranks' slices, and with them every trace of a difference.
    if (update != nullptr) check_.look_for_writes();
    Ballot ballot;
    const auto any_edit = ballot.add_flag(edited);
    const auto any_write = ballot.add_flag(update != nullptr && check_.is_written());
    const auto gradients = ballot.add_digest(defined);
    const auto settings = ballot.add_digest(update != nullptr ? update->digest : 0);
    const auto weights = ballot.add_digest(update != nullptr ? check_.digest_now() : std::nullopt);
    ballot.cast(group_.state(), call.as(update != nullptr ? "optimizer step" : "clipping"));

    if (update != nullptr && ballot.differs(settings)) update->explain();
    edited = ballot.any(any_edit);
    if (edited || ballot.differs(gradients)) {
      OutsideGradients outside;
      outside.add(held);
      outside.require_agreement(group_, parameters_, /*count=*/true, call);
    }
    ready.weights_were_written = ballot.any(any_write);
    suspected = suspected || ready.weights_were_written || ballot.differs(weights);
  }
  if (suspected) check_.confirm(ReplicaCheck::Moment::Update, call);
  if (!edited) return ready;

  exchange().divide();
  for (const int index : ready.present) {
    if (is_edited(held[index])) gradients_.adopt(index, held[index]);
  }
  if (exchange().sharded()) group_.barrier(call.as("edited gradients"));
  return ready;
}

at::Tensor ReplicaState::clip(double max_norm, const Call& call) {
  require_between_steps("clip_grad_norm()", call);
  group_.state().refuse_capture(call);
  if (!(max_norm > 0)) {
    throw Error(concat("max_norm at ", call.place(), " must be positive, not ", max_norm));
  }
  const Span span(group_, "clip");
  const at::NoGradGuard no_grad;
  const std::vector<int> present = settle(nullptr, /*after_step=*/true, call).present;
  Exchange& way = exchange();
  at::Tensor norm = way.norm(present, call.as("gradient norm"));
  if (!hears_of_updates()) confirm_results();
  if (present.empty()) return norm;

  if (!one_.defined()) one_ = at::ones({}, norm.options());
  // Unlike a clamp, fmax turns NaN into 1, which keeps it out of the buckets' padding.
  const bool fused = update_can_divide() && way.kernels().stores_quotient();
  at::Tensor divisor = at::empty({}, norm.options().dtype(fused ? at::kFloat : at::kDouble));
  at::fmax_out(divisor, norm.add(1e-6).div_(max_norm), one_);
  if (group_.state().host_computes() && divisor.item<double>() == 1) return norm;

  divide_gradients(divisor, present, call);
  return norm;
}

bool ReplicaState::update_can_divide() const {
  const Exchange& way = exchange();
  return way.can_defer_division() &&
         (way.sharded() || (way.kernels().stores_quotient() && updater_has_all()));
}

void ReplicaState::divide_gradients(const at::Tensor& divisor, const std::vector<int>& present,
                                    const Call& call) {
  Exchange& way = exchange();
  way.divide_later(divisor);
  if (!update_can_divide() || !gradients_.make_lazy(present)) {
    way.divide();
    if (way.sharded() && way.is_readable()) group_.barrier(call.as("divided gradients"));
  }
  gradients_.refresh(present);
}

ReplicaState::Ready ReplicaState::before_update(const Settings& settings, bool after_step,
                                                const Call& call) {
  require_between_steps("the optimizer's step()", call);
  group_.state().refuse_capture(call);
  group_.state().throw_if_failed();
  Ready ready = settle(&settings, after_step, call);
  prepare_for_update(call);
  return ready;
}

void ReplicaState::after_update() {
  updated_ = knows_updates_ = true;
  if (mark_) mark_->updated = true;
  check_.forget_writes();
}

bool ReplicaState::before_stock_update(const Call& call) {
  if (step_ || group_.state().ordering().capturing()) return true;
  group_.state().throw_if_failed();
  knows_updates_ = true;
  const bool after_step = !updated_ && steps_ > 0;
  const bool has_gradients = std::ranges::any_of(
      parameters_.tensors(), [](const at::Tensor& tensor) { return tensor.grad().defined(); });
  if (has_gradients && (plain_backward_ || steps_ == 0) &&
      !(after_step && gradients_.shows_any())) {
    updated_ = true;
    return !check_.enabled();
  }
  if (check_.suspected_for()) check_.confirm(ReplicaCheck::Moment::Update, call);
  prepare_for_update(call);
  updated_ = true;
  if (mark_) mark_->updated = true;
  return true;
}

at::Tensor ReplicaState::guard_stock_update(bool takes_found_inf) {
  if (group_.device().is_cpu() || !guard_.checks() || group_.state().ordering().capturing())
    return {};
  guards_stock_updates_ = true;
  // A fused SGD cannot leave out its first step, so only a job that is about to stop relies on it.
  if (takes_found_inf && !guard_.skips()) return found_inf();
  guard_.catch_up();
  if (guard_.skips() && !guard_.last_ranks().empty() && gradients_.shows_any())
    gradients_.discard();
  return {};
}

void ReplicaState::require_equal_gradients(const Call& call) {
  Claims claims;
  for (int index = 0; index < parameters_.count(); ++index) {
    const at::Tensor& gradient = parameters_.tensor(index).grad();
    if (gradient.defined()) claims.emplace_back(index, gradient);
  }
  OutsideGradients outside;
  outside.add(claims);
  outside.require_agreement(group_, parameters_, /*count=*/true, call);
}

}  // namespace allstep::detail
