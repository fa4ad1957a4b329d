#include "runtime/replica/step.h"

#include <allstep/trace.h>

#include <algorithm>
#include <cmath>

#include "collectives/diagnosis.h"
#include "common/text.h"
#include "runtime/data/samplers_in_use.h"
#include "runtime/replica/replica_state.h"
#include "runtime/replica/verified_step.h"

namespace allstep::detail {
namespace {

/// An optimizer that is known to come decides on a suspicion, but not later than this many steps.
constexpr int kLongestSuspicion = 50;

/// Runs `action`, and says what to do if this rank's step met another collective, or none.
template <typename Action>
void explaining_skips(const StepDriver* driver, const Action& action) {
  constexpr const char* kSkip =
      "\nAll ranks take each step: one without samples calls skip(), and does not `continue` or "
      "leave the loop early.";
  constexpr const char* kNoSkip =
      "\nWith gather_with_grad() no rank can skip(): one without samples runs "
      "forward on an empty batch, and backward() with that loss.";
  try {
    action();
  } catch (const MismatchError& error) {
    throw MismatchError(concat(error.what(), error.in_model() ? kNoSkip : kSkip), error.calls());
  } catch (const PeerError& error) {
    if (error.cause() != PeerError::Cause::Left) throw;
    throw error.with_advice(kSkip);
  } catch (const Error& error) {
    const bool is_repeated = dynamic_cast<const LossRefused*>(&error) != nullptr &&
                             driver != nullptr && driver->can_count_ahead();
    if (!is_repeated) verify_refusal(error);
    throw;
  }
}

/// A half type would round a loss's seed, differently on each rank. So the seed is given rounded,
/// and what is returned makes up for that in the gradients.
double take_out_rounding(std::vector<SeededLoss>& losses) {
  for (const SeededLoss& each : losses) {
    if (each.seed == 0 || !each.loss.defined() || each.loss.element_size() != 2) continue;
    int exponent = 0;
    const auto fraction = static_cast<float>(std::frexp(each.seed, &exponent));
    const float rounded = each.loss.scalar_type() == at::kHalf
                              ? static_cast<float>(c10::Half(fraction))
                              : static_cast<float>(c10::BFloat16(fraction));
    const double rest = each.seed / std::ldexp(static_cast<double>(rounded), exponent);
    for (SeededLoss& any : losses) any.seed /= rest;
    return rest;
  }
  return 1;
}

}  // namespace

Step::Step(ReplicaState& replica, std::optional<Declaration> declaration)
    : replica_(replica),
      group_(replica.group),
      declared_(std::move(declaration)),
      sharded_(replica.model.sharded()),
      loss_(replica, declared_) {
  replica_.losses.open_step(group_.state().connection.generation);
}

std::string Step::progress() const {
  return declared_ ? concat(done_, " of its ", declared_->micro_batches, " micro-batches")
                   : concat(done_, " micro-batches, and not the last");
}

// A sound step opens with its first micro-batch, so that zero_grad() may still come before that.
void Step::begin(const Call& call) {
  const std::vector<double> weights = declared_->weights.value_or(std::vector<double>());
  if (declared_->micro_batches > 0 && are_weights(weights)) {
    if (driver_ == nullptr) replica_.rng.begin_micro_batch(1);
    return;
  }
  const MicroBatch nothing;
  loss_.read(nothing, call);
  explaining_skips(driver_, [&] {
    replica_.norms.serve_forward(has_graph_collectives(), call);
    open(call);
  });
  complete_ = true;
  attempt([&] {
    check_weights(weights, call);
    if (declared_->micro_batches >= 0) return loss_.check_declared_totals(call);
    throw Error(
        concat("the step at ", call.place(), " has ", declared_->micro_batches, " micro-batches"));
  });
  serve_backward(call);
}

void Step::backward(const MicroBatch& micro_batch, const Call& call) {
  const bool is_last = declared_ ? done_ + 1 == declared_->micro_batches : micro_batch.last;
  explaining_skips(driver_, [&] {
    loss_.read(micro_batch, call);  // It may run a checkpointed part of the model again.
    replica_.norms.serve_forward(!is_last || has_graph_collectives(), call);
    if (!is_open_) return open(call);
    if (!declared_) attempt([&] { sum_weights(call); });
  });
  ++done_;
  complete_ = complete_ || is_last;
  attempt([&] { run_backward(micro_batch, call); });
  if (sharded_ != nullptr) attempt([&] { sharded_->end_micro_batch(complete_); });
  serve_backward(call);
  if (!complete_ && driver_ == nullptr) replica_.rng.begin_micro_batch(1 + done_);
}

void Step::finish(const Call& call) {
  explaining_skips(driver_, [&] {
    try {
      const Span span(group_, "reduce");
      replica_.graph_collectives_seen = replica_.context.graph_collectives.run;
      Reducer::Outcome outcome = replica_.reducer.finish();
      if (driver_ != nullptr) driver_->before_close();
      const Summary summary = close(outcome, call);
      commit(std::move(outcome), summary, call);
    } catch (...) {
      // Closing may fail as a result, but the first error is the cause.
      if (failure_ && !repeats_) std::rethrow_exception(failure_);
      throw;
    }
  });
}

void Step::attempt(const std::function<void()>& part) {
  try {
    if (!failure_) part();
  } catch (...) {
    failure_ = driver_ != nullptr ? driver_->review_failure() : std::current_exception();
    repeats_ = !failure_;
    if (repeats_) failure_ = std::make_exception_ptr(RepeatStep());
    complete_ = true;
  }
}

bool Step::has_graph_collectives() const {
  const GraphCollectives& in_graph = replica_.context.graph_collectives;
  return in_graph.alive > 0 || in_graph.run != replica_.graph_collectives_seen;
}

// A rank that has failed serves too, so that the others reach the end of the step.
void Step::serve_backward(const Call& call) {
  try {
    replica_.norms.serve_backward(complete_, loss_.had_samples() && !failure_, call);
  } catch (...) {
    attempt([] { throw; });
  }
}

// ---- Open

void Step::open(const Call& call) {
  ConsistencyCheck& check = replica_.check;
  Update& update = replica_.update;
  SamplersInUse& samplers = SamplersInUse::of(group_.state());
  replica_.scaler.catch_up(/*unread=*/1);
  if (check.suspected_for() >= (update.has_happened() ? kLongestSuspicion : 0)) {
    check.verify(ConsistencyCheck::Moment::NextStep, call);
  }
  std::vector<GradState> grads = inspect_gradients();

  FusedSum sum;
  loss_.add_fields(sum);
  const bool has_samples = loss_.has_samples();
  const auto with_samples = sum.count(has_samples);
  const auto first_has_samples = sum.count(has_samples && group_.rank() == 0);
  const auto keep_gradients = sum.count(std::ranges::any_of(grads, &GradState::defined));
  const auto changed_model = sum.count(replica_.model_has_changed());
  const auto unusual_writes = sum.count(check.look_for_writes().unusual);
  const auto unusual_sparse_writes = sum.count(check.has_unusual_sparse_writes());
  const auto external_leaves = sum.count(check.has_external_leaves());
  const auto shard = sum.count(update.optimizer().sharded);
  const auto take_found_inf = sum.count(update.takes_found_inf());
  const auto want_balance = sum.count(samplers.wants_balance(loss_.work()));
  sum.run(group_.state(), replica_.labelled(call, "start of a step"));

  loss_.take_totals(sum, call);
  all_take_found_inf_ = sum[take_found_inf] == group_.size();
  if (sum[want_balance] > 0) samplers.balance(group_.state(), replica_.labelled(call, "speeds"));
  replica_.reducer.gradients().withdraw();
  int source_rank = 0;
  if (sum[with_samples] > 0 && sum[with_samples] < group_.size() &&
      (sum[keep_gradients] > 0 || sum[first_has_samples] == 0)) {
    source_rank = choose_source_rank(has_samples, grads, call);
  }
  if (sum[changed_model] > 0) sync_parameters(grads, call);
  if (sum[external_leaves] > 0) check.verify_leaves(call);
  if (group_.size() > 1) external_.add(grads);
  check.sample(/*whole=*/sum[unusual_writes] > 0, /*whole_sparse=*/sum[unusual_sparse_writes] > 0);

  if (update.is_applied() && replica_.reducer.exchange().sharded() &&
      std::ranges::any_of(grads, &GradState::untouched)) {
    replica_.warn_once("not zeroed", [&] {
      return concat("the step at ", call.place(),
                    " adds to gradients that the optimizer has already applied, as PyTorch does: "
                    "call zero_grad() in between");
    });
  }
  // Unscaled in a half type, the small gradients that the scale has saved would be lost after all.
  if (replica_.reducer.order().layout()->has_half_gradients() || sharded_ != nullptr) {
    loss_scale_ = replica_.scaler.copy_of_scale();
  }
  replica_.reducer.open({.sharded = sum[shard] == group_.size(),
                         .check_finite = replica_.scaler.checks(),
                         .check_hooks = check.is_thorough(),
                         .loss_scale = loss_scale_,
                         .source_rank = source_rank,
                         .call = replica_.labelled(call, "gradients")},
                        grads, call);
  if (loss_.may_divide() && replica_.reducer.gradients().hold_values(grads))
    loss_.forbid_division();
  if (sharded_ != nullptr) sharded_->open_step();
  is_open_ = true;
}

std::vector<GradState> Step::inspect_gradients() {
  Gradients& gradients = replica_.reducer.gradients();
  std::vector<GradState> grads = gradients.inspect();
  if (!replica_.scaler.skips() || std::ranges::none_of(grads, &GradState::untouched)) return grads;
  replica_.scaler.catch_up();  // A skipped step's gradients must not be added to.
  if (replica_.scaler.last_ranks().empty()) return grads;
  gradients.discard();
  return gradients.inspect();
}

// A rank without samples may well have left out zero_grad() along with forward.
int Step::choose_source_rank(bool has_samples, std::vector<GradState>& grads, const Call& call) {
  Comm& comm = group_.state();
  const Call label = replica_.labelled(call, "gradients of earlier steps");
  const auto source = static_cast<int>(comm.reduce<std::int64_t>(
      {has_samples ? group_.rank() : group_.size()}, ReduceOp::Min, label)[0]);
  enum Kept : std::uint8_t { Nothing, Tensor, Value };
  std::vector<std::uint8_t> kept(grads.size());
  for (std::size_t index = 0; group_.rank() == source && index < grads.size(); ++index) {
    kept[index] = grads[index].in_bucket ? Value : grads[index].defined ? Tensor : Nothing;
  }
  kept = comm.reduce(std::move(kept), ReduceOp::Max, label);
  for (std::size_t index = 0; !has_samples && index < grads.size(); ++index) {
    GradState& own = grads[index];
    if (!own.is_partial) own = {};
    own.in_bucket = kept[index] == Value;
    own.defined = own.defined || own.in_bucket;
    if (kept[index] == Nothing) replica_.reducer.gradients().abandon(static_cast<int>(index));
  }
  return source;
}

void Step::sync_parameters(std::vector<GradState>& grads, const Call& call) {
  replica_.norms.follow(/*after_forward=*/true, call);
  const Parameters& parameters = replica_.model.parameters();
  const std::vector<Shape> before = parameters.shapes();
  const std::vector<int> replaced = replica_.sync_parameters(call);
  grads.resize(parameters.count());
  for (std::size_t index = 0; index < before.size(); ++index) {
    if (before[index].sizes != parameters.shapes()[index].sizes) grads[index] = {};
  }
  for (const int index : replaced) {
    const at::Tensor gradient = std::exchange(parameters.tensor(index).mutable_grad(), {});
    grads[index] = {.defined = gradient.defined(), .extra = gradient, .external_grad = gradient};
  }
}

// ---- Backward

void Step::sum_weights(const Call& call) {
  FusedSum sum;
  loss_.add_fields(sum);
  sum.run(group_.state(), replica_.labelled(call, "a micro-batch's weight"));
  loss_.take_totals(sum, call);
}

void Step::run_backward(const MicroBatch& micro_batch, const Call& call) {
  const std::unique_ptr<ScaledBranches> scaled = loss_.weigh(complete_, call);
  if (micro_batch.losses.empty()) return;
  if (done_ > 1 && replica_.model_has_changed()) {
    throw Error(concat("at ", call.place(),
                       ", a parameter was added, changed or unfrozen within a step: do so before "
                       "begin_step()"));
  }
  const Factor scale = replica_.scaler.scale();
  std::vector<SeededLoss> losses;
  for (std::size_t index = 0; index < micro_batch.losses.size(); ++index) {
    const Share& share = scaled->seeds()[index];
    if (share.is_zero() && !loss_.any_rank_had_samples()) continue;
    const bool has_both = share.on_device.defined() && scale.on_device.defined();
    losses.push_back({micro_batch.losses[index].loss, scale.on_host * share.on_host,
                      has_both                    ? share.on_device.mul(scale.on_device)
                      : share.on_device.defined() ? share.on_device
                                                  : scale.on_device});
  }
  Factor of_gradients = loss_scale_.defined() ? Factor() : replica_.scaler.inverse_scale();
  const double for_rounding = take_out_rounding(losses);
  of_gradients.on_host *= for_rounding;
  if (sharded_ != nullptr) sharded_->begin_backward(for_rounding);
  replica_.check.observe_leaves(losses);

  const GraphCollectives& in_graph = replica_.context.graph_collectives;
  if (declared_ && declared_->micro_batches > 1 && in_graph.alive > 0) {
    replica_.warn_once("accumulation", [&] {
      return concat(
          "BatchNorm and gather_with_grad() see one micro-batch at a time, so the step at ",
          call.place(), " differs from one on the whole batch");
    });
  }
  const bool may_send = complete_ && !has_graph_collectives() && !replica_.norms.serves_backward();
  const Span span(group_, "backward");
  replica_.reducer.collect(
      [&] { detail::run_backward(replica_.context, losses, micro_batch.retain_graph); },
      of_gradients, may_send);
}

}  // namespace allstep::detail
