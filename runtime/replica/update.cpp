#include "runtime/replica/update.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/fmax.h>
#include <ATen/ops/ones.h>
#include <allstep/trace.h>

#include <algorithm>

#include "collectives/diagnosis.h"
#include "common/hash.h"
#include "common/text.h"
#include "runtime/base/tensor_parts.h"
#include "runtime/comm/fused_all_reduce.h"
#include "runtime/replica/replica_state.h"

namespace allstep::detail {
namespace {

/// Meta-learning updates the weights on each rank alone, but not this often without a step.
constexpr int kLongestInnerLoop = 100;

}  // namespace

bool Update::optimizer_has_all() const {
  const Parameters& parameters = replica_.model.parameters();
  for (int index = 0; index < parameters.count(); ++index) {
    const bool has = index < std::ssize(optimizer_.groups) && optimizer_.groups[index] >= 0;
    if (!has && parameters.tensor(index).requires_grad()) return false;
  }
  return optimizer_.identity != nullptr;
}

bool Update::takes_found_inf() const {
  return !replica_.group.device().is_cpu() && !guards_stock_optimizer_ && optimizer_has_all();
}

void Update::notice_step(const Call& call) {
  state_ = State::Reduced;
  has_local_gradients_ = false;
  local_updates_ = 0;
  if (!is_announced()) announce(call);
}

void Update::on_reconfigure(bool has_happened) {
  state_ = State::Applied;
  has_local_gradients_ = false;
  has_happened_ = has_happened;
}

void Update::announce(const Call& call) {
  if (observer_ != nullptr) observer_->before_update(state_ != State::Applied, call);
}

Update::Ready Update::absorb_grad_edits(const Settings* settings, bool after_step,
                                        const Call& call) {
  const Group& group = replica_.group;
  const Parameters& parameters = replica_.model.parameters();
  ConsistencyCheck& check = replica_.check;
  Gradients& gradients = replica_.reducer.gradients();
  Exchange& exchange = gradients.exchange();
  const bool updates = settings != nullptr;

  std::vector<GradState> grads = gradients.inspect();
  Ready ready;
  std::vector<int> edited;  // Those of which the bucket does not hold what `.grad` shows.
  std::uint64_t defined = 0;
  for (int index = 0; index < parameters.count(); ++index) {
    if (!exchange.layout().covers(index)) grads[index] = {};
    if (!grads[index].defined) continue;
    // torch.distributed.checkpoint starts an optimizer's state by a step on zeros.
    const at::Tensor& external = grads[index].external_grad;
    if (grads[index].is_partial || (!after_step && !grads[index].is_summed && external.defined() &&
                                    dense_parts(external).back().any().item<bool>())) {
      throw Error(concat("at ", call.place(), ", the gradient of ", parameters.name(index),
                         " is this rank's alone: call the backward() of its own replica, and not "
                         "the loss's or another replica's"));
    }
    const at::Tensor& parameter = parameters.tensor(index);
    const Shape& shape = exchange.layout().shape(index);
    if (parameter.scalar_type() != shape.type || parameter.sizes() != shape.sizes ||
        parameter.device() != group.device()) {
      throw Error(concat("at ", call.place(), ", parameter ", parameters.name(index),
                         " has another type, shape or device than in backward: change the model "
                         "after the update"));
    }
    ready.present.push_back(index);
    const bool is_standalone = gradients.is_standalone(index);
    defined = mix(defined, 2 * index + is_standalone);
    if (!is_standalone && (grads[index].extra.defined() || !grads[index].in_bucket)) {
      edited.push_back(index);
    }
  }

  bool any_edited = !edited.empty();
  bool suspected = updates && check.suspected_for();
  if (exchange.sharded()) {
    // The update will mix the ranks' slices, and with them every trace of a difference.
    if (updates) check.look_for_writes();
    FusedAllReduce all;
    const auto any_edit = all.add_flag(any_edited);
    const auto any_write = all.add_flag(updates && check.is_written());
    const auto present = all.add_digest(defined);
    const auto options = all.add_digest(updates ? settings->digest : 0);
    const auto weights = all.add_digest(updates ? check.digest_now() : std::nullopt);
    all.run(group.state(), call.as(updates ? "optimizer step" : "clipping"));

    if (updates && all.differs(options)) settings->explain();
    any_edited = all.any(any_edit);
    if (any_edited || all.differs(present)) {
      ExternalGradients external;
      external.add(grads);
      external.require_agreement(group, parameters, /*count=*/true, call);
    }
    ready.weights_were_written = all.any(any_write);
    suspected = suspected || all.differs(weights);
  }
  if (suspected || ready.weights_were_written) {
    using Moment = ConsistencyCheck::Moment;
    check.verify(suspected ? Moment::Update : Moment::ShardedUpdate, call);
  }
  if (!any_edited) return ready;

  exchange.divide();
  for (const int index : edited) gradients.adopt(index, grads[index]);
  if (exchange.sharded()) group.barrier(call.as("edited gradients"));
  return ready;
}

at::Tensor Update::clip(double max_norm, const Call& call) {
  Comm& comm = replica_.group.state();
  replica_.require_between_steps("clip_grad_norm()", call);
  comm.refuse_capture(call);
  if (!(max_norm > 0)) {
    throw Error(concat("max_norm at ", call.place(), " must be positive, not ", max_norm));
  }
  const Span span(replica_.group, "clip");
  const at::NoGradGuard no_grad;
  const std::vector<int> present = absorb_grad_edits(nullptr, /*after_step=*/true, call).present;
  Exchange& exchange = replica_.reducer.exchange();
  const auto [bucketed, standalone] = replica_.reducer.gradients().split(present);
  std::vector<at::Tensor> others;
  others.reserve(standalone.size());
  for (const int index : standalone)
    others.push_back(replica_.model.parameters().tensor(index).grad());
  at::Tensor norm = exchange.norm(bucketed, others, call.as("gradient norm"));
  ShardedParameters* const sharded = replica_.model.sharded();
  if (sharded != nullptr) norm = norm.hypot(sharded->gradient_norm());
  if (observer_ != nullptr && !is_announced()) observer_->confirm_results();
  if (present.empty() && sharded == nullptr) return norm;

  if (!one_.defined()) one_ = at::ones({}, norm.options());
  const bool fused =
      optimizer_can_divide() && exchange.kernels().stores_quotient() && others.empty();
  at::Tensor divisor = at::empty({}, norm.options().dtype(fused ? at::kFloat : at::kDouble));
  // Unlike a clamp, fmax turns NaN into 1, which keeps it out of the buckets' padding.
  at::fmax_out(divisor, norm.add(1e-6).div_(max_norm), one_);
  if (comm.host_computes() && divisor.item<double>() == 1) return norm;
  if (!present.empty()) divide(divisor, present, call);
  if (sharded != nullptr) sharded->divide_gradients(divisor);
  return norm;
}

bool Update::optimizer_can_divide() const {
  const Exchange& exchange = replica_.reducer.exchange();
  return exchange.can_defer_division() &&
         (exchange.sharded() || (exchange.kernels().stores_quotient() && optimizer_has_all()));
}

void Update::divide(const at::Tensor& divisor, const std::vector<int>& present, const Call& call) {
  Gradients& gradients = replica_.reducer.gradients();
  Exchange& exchange = gradients.exchange();
  const auto [bucketed, standalone] = gradients.split(present);
  for (const int index : standalone) gradients.divide_standalone(index, divisor);
  exchange.divide_later(divisor);
  if (!optimizer_can_divide() || !gradients.make_lazy(bucketed)) {
    exchange.divide();
    if (exchange.sharded() && exchange.is_readable()) {
      replica_.group.barrier(call.as("divided gradients"));
    }
  }
  gradients.refresh(bucketed);
}

Update::Ready Update::begin(const Settings& settings, bool after_step, const Call& call) {
  replica_.require_between_steps("the optimizer's step()", call);
  replica_.group.state().refuse_capture(call);
  replica_.group.state().throw_if_failed();
  Ready ready = absorb_grad_edits(&settings, after_step, call);
  replica_.reducer.move_into_buckets(replica_.group, call.as("dense gradients"));
  announce(call);
  return ready;
}

at::Tensor Update::found_inf() const {
  return replica_.scaler.found_inf(/*sums_confirmed=*/observer_ != nullptr);
}

void Update::end() {
  state_ = State::Applied;
  has_happened_ = true;
  ++count_;
  replica_.check.forget_writes();
}

bool Update::uses_local_gradients() const {
  if (replica_.steps > 0 && !has_local_gradients_) return false;
  if (state_ == State::Reduced && replica_.reducer.gradients().shows_any()) return false;
  return std::ranges::any_of(replica_.model.parameters().tensors(),
                             [](const at::Tensor& tensor) { return tensor.grad().defined(); });
}

void Update::begin_stock(const Call& call) {
  if (replica_.step || replica_.group.state().stream_sync().capturing()) return;
  replica_.group.state().throw_if_failed();
  has_happened_ = true;
  if (uses_local_gradients()) {
    state_ = State::Applied;
    return count_local_update(call);
  }
  if (replica_.check.suspected_for()) replica_.check.verify(ConsistencyCheck::Moment::Update, call);
  announce(call);
  state_ = State::Applied;
  ++count_;
}

// An update on local gradients is an inner loop's, or else the replica's backward() was forgotten.
void Update::count_local_update(const Call& call) {
  if (!replica_.check.enabled()) return;
  if (local_updates_ == 0) first_local_update_ = call.place();
  if (++local_updates_ != kLongestInnerLoop) return;
  if (replica_.steps > 0) {
    return warn(
        concat(kLongestInnerLoop, " updates in a row at ", call.place(),
               " have used this rank's own gradients, so the replicas drift apart: call the "
               "replica's backward(), not the loss's"));
  }
  const std::string message = forgotten_backward();
  local_updates_ = 0;
  throw Error(message);
}

std::string Update::forgotten_backward() const {
  if (local_updates_ == 0 || replica_.steps > 0) return "";
  return concat("the optimizer at ", first_local_update_,
                " has used this rank's own gradients, and the replica has taken no step, so each "
                "rank has trained a model of its own: call the replica's backward(), not the "
                "loss's. If the ranks are meant to differ, turn verify_replicas off");
}

at::Tensor Update::guard_stock(bool takes_found_inf) {
  GradScaler& scaler = replica_.scaler;
  const Comm& comm = replica_.group.state();
  if (comm.connection.device.is_cpu() || !scaler.checks() || comm.stream_sync().capturing())
    return {};
  guards_stock_optimizer_ = true;
  // A fused SGD cannot leave out its first step, so only a job that is about to stop relies on it.
  if (takes_found_inf && !scaler.skips()) return found_inf();
  scaler.catch_up();
  Gradients& gradients = replica_.reducer.gradients();
  if (scaler.skips() && !scaler.last_ranks().empty() && gradients.shows_any()) gradients.discard();
  return {};
}

}  // namespace allstep::detail
