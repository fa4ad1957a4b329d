// A step up to the end of its last backward.

#include <allstep/gather.h>
#include <allstep/trace.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "runtime/step/replica_state.h"

namespace allstep::detail {
namespace {

constexpr std::size_t kMostTerms = 32;
/// An optimizer that is known to come decides on a suspicion, but not later than this.
constexpr int kLongestSuspicion = 50;

/// What opening a step sums over the ranks. The terms' weights follow.
enum Opening : std::uint8_t {
  RanksWithTerms,
  Terms,
  SquaredTerms,
  RanksWithSamples,
  FirstRankHasSamples,
  RanksThatKeepGradients,
  RanksWithChangedModel,
  RanksWithUnusualWrites,
  RanksWithOutsideParameters,
  RanksThatShard,
  RanksThatGate,
  RanksThatWantBalance,
  Weights
};

bool is_weight(double weight) { return weight >= 0 && std::isfinite(weight); }

bool are_weights(const std::vector<double>& weights) {
  return weights.size() <= kMostTerms && std::ranges::all_of(weights, is_weight);
}

void check_weights(const std::vector<double>& weights, const Call& call) {
  if (are_weights(weights)) return;
  if (weights.size() > kMostTerms) {
    throw Error(concat("the step at ", call.place(), " has ", weights.size(),
                       " loss terms, and the limit is ", kMostTerms,
                       ": add up those that share a weight"));
  }
  throw Error(concat("the weights at ", call.place(), " must be finite and not negative, but are ",
                     join(weights)));
}

std::vector<double> weights_of(const std::vector<Term>& terms) {
  std::vector<double> weights;
  weights.reserve(terms.size());
  for (const Term& term : terms) weights.push_back(term.weight);
  return weights;
}

[[noreturn]] void refuse_term_counts(const Group& group, std::size_t mine, const Call& call) {
  std::vector<std::int64_t> counts;
  for (const Value& count : gather_each(group, mine, call)) {
    counts.push_back(count.as<std::int64_t>());
  }
  throw Error(concat("the ranks have different numbers of loss terms at ", call.place(), " (",
                     join(counts), "): give a term that a rank lacks a weight of 0"));
}

/// Runs `action`, and says what to do if this rank's step met another collective, or none.
template <typename Action>
void explaining_skips(const Action& action) {
  constexpr const char* kSkip =
      "\nAll ranks take each step: one without samples calls skip(), and does not `continue` or "
      "leave the loop early.";
  constexpr const char* kNoSkip =
      "\nWith SyncBatchNorm or gather_with_grad() no rank can skip(): one without samples runs "
      "forward on an empty batch, and backward() with that loss and a weight of 0.";
  try {
    action();
  } catch (const MismatchError& error) {
    throw MismatchError(concat(error.what(), error.in_model() ? kNoSkip : kSkip), error.calls());
  } catch (const PeerError& error) {
    if (error.cause() != PeerError::Cause::Left) throw;
    throw error.with_advice(kSkip);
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

void ReplicaState::start(const std::vector<double>& weights, int micro_batches, const Call& call) {
  require_membership(call);
  if (mark_ && steps_since_mark() > 0) mark_->began_another = true;
  step_ = Step{.declared = weights,
               .given = std::vector<double>(weights.size()),
               .micro_batches = micro_batches};
}

// The step opens with its first micro-batch, so that zero_grad() may still come before that.
void ReplicaState::begin_step(const std::vector<double>& weights, int micro_batches,
                              const Call& call) {
  require_between_steps("begin_step()", call);
  group_.state().refuse_capture(call);
  start(weights, micro_batches, call);
  if (micro_batches > 0 && are_weights(weights)) return random_.start(steps_, 1);
  advance(
      [&] {
        check_weights(weights, call);
        if (micro_batches < 0) {
          throw Error(
              concat("the step at ", call.place(), " has ", micro_batches, " micro-batches"));
        }
      },
      call);
}

void ReplicaState::backward(const std::vector<Term>& terms, bool retain_graph, const Call& call) {
  group_.state().refuse_capture(call);
  if (!step_) start(weights_of(terms), 1, call);
  advance([&] { run_micro_batch(terms, retain_graph, call); }, call);
}

void ReplicaState::require_between_steps(const char* action, const Call& call) const {
  if (!step_) return;
  throw Error(concat(action, " at ", call.place(), " comes within a step: rank ",
                     group_.state().id_of(group_.rank()), " has run ", step_->done, " of its ",
                     step_->micro_batches, " micro-batches"));
}

// Bad arguments count as nothing here, and are refused once the step is open, so that all ranks
// throw.
void ReplicaState::open(const Call& call) {
  Step& step = *step_;
  guard_.catch_up(/*unread=*/1);
  if (check_.suspected_for() >= (knows_updates_ ? kLongestSuspicion : 0)) {
    check_.confirm(ReplicaCheck::Moment::NextStep, call);
  }
  std::vector<Held> held = gradients_.inspect();
  if (guard_.skips() && std::ranges::any_of(held, &Held::untouched)) {
    guard_.catch_up();  // A skipped step's gradients must not be added to.
    if (!guard_.last_ranks().empty()) {
      gradients_.discard();
      held = gradients_.inspect();
    }
  }

  const std::size_t terms = step.declared.size() <= kMostTerms ? step.declared.size() : 0;
  std::vector<double> sums(Weights + kMostTerms);
  for (std::size_t term = 0; term < terms; ++term) {
    if (is_weight(step.declared[term])) sums[Weights + term] = step.declared[term];
  }
  const bool has_samples = std::ranges::any_of(sums, [](double weight) { return weight > 0; });
  sums[RanksWithTerms] = terms > 0;
  sums[Terms] = static_cast<double>(terms);
  sums[SquaredTerms] = static_cast<double>(terms * terms);
  sums[RanksWithSamples] = has_samples;
  sums[FirstRankHasSamples] = has_samples && group_.rank() == 0;
  sums[RanksThatKeepGradients] = std::ranges::any_of(held, &Held::defined);
  sums[RanksWithChangedModel] = model_has_changed();
  sums[RanksWithUnusualWrites] = check_.look_for_writes().unusual;
  sums[RanksWithOutsideParameters] = outside_parameters_.needs_check(model_);
  sums[RanksThatShard] = updater_.sharded;
  sums[RanksThatGate] = !group_.device().is_cpu() && updater_has_all() && !guards_stock_updates_;
  sums[RanksThatWantBalance] = group_.state().samplers.wants_balance(sums[Weights]);
  sums = group_.state().reduce(std::move(sums), ReduceOp::Sum, labelled(call, "start of a step"));
  // The counts are equal exactly if their variance is 0.
  if (sums[RanksWithTerms] * sums[SquaredTerms] != sums[Terms] * sums[Terms]) {
    refuse_term_counts(group_, terms, call);
  }
  const auto agreed = static_cast<int>(sums[Terms] / std::max(sums[RanksWithTerms], 1.0));
  step.totals.assign(sums.begin() + Weights, sums.begin() + Weights + agreed);
  step.gated = sums[RanksThatGate] == group_.size();
  if (sums[RanksThatWantBalance] > 0) {
    group_.state().samplers.balance(group_.state(), labelled(call, "speeds"));
  }

  gradients_.withdraw();
  int keeper = 0;
  if (sums[RanksWithSamples] > 0 && sums[RanksWithSamples] < group_.size() &&
      (sums[RanksThatKeepGradients] > 0 || sums[FirstRankHasSamples] == 0)) {
    keeper = choose_keeper(has_samples, held, call);
  }
  if (sums[RanksWithChangedModel] > 0) follow_model_in_step(held, call);
  if (sums[RanksWithOutsideParameters] > 0) {
    outside_parameters_.check(group_, model_, parameters_, call);
  }
  if (group_.size() > 1) step.outside.add(held);
  check_.sample(/*whole=*/sums[RanksWithUnusualWrites] > 0);

  const std::shared_ptr<Exchange> previous = gradients_.shared_exchange();
  if (updated_ && previous->sharded() && std::ranges::any_of(held, &Held::untouched)) {
    warn_once(warned_.not_zeroed, [&] {
      return concat("the step at ", call.place(),
                    " adds to gradients that the optimizer has "
                    "already applied, as PyTorch does: call zero_grad() in between");
    });
  }
  make_exchange(sums[RanksThatShard] == group_.size(), call);
  // Unscaled in a half type, the small gradients that the scale has saved would be lost after all.
  if (std::ranges::any_of(exchange().layout().buckets(), [](const Layout::Bucket& bucket) {
        return c10::elementSize(bucket.type) == 2;
      })) {
    step.loss_scale = guard_.copy_of_scale();
  }
  reducer_->open({guard_.checks(), step.loss_scale, keeper, labelled(call, "gradients")}, held,
                 *previous);
  step.is_open = true;
}

// A rank without samples may well have left out zero_grad() along with forward.
int ReplicaState::choose_keeper(bool has_samples, std::vector<Held>& held, const Call& call) {
  GroupState& group = group_.state();
  const Call label = labelled(call, "gradients of earlier steps");
  const auto keeper = static_cast<int>(group.reduce<std::int64_t>(
      {has_samples ? group_.rank() : group_.size()}, ReduceOp::Min, label)[0]);
  enum Kept : std::uint8_t { Nothing, Tensor, Value };
  std::vector<std::uint8_t> kept(held.size());
  for (std::size_t index = 0; group_.rank() == keeper && index < held.size(); ++index) {
    kept[index] = held[index].in_bucket ? Value : held[index].defined ? Tensor : Nothing;
  }
  kept = group.reduce(std::move(kept), ReduceOp::Max, label);
  for (std::size_t index = 0; !has_samples && index < held.size(); ++index) {
    Held& own = held[index];
    if (!own.is_partial) own = {};
    own.in_bucket = kept[index] == Value;
    own.defined = own.defined || own.in_bucket;
    if (kept[index] == Nothing) gradients_.abandon(static_cast<int>(index));
  }
  return keeper;
}

void ReplicaState::follow_model_in_step(std::vector<Held>& held, const Call& call) {
  const std::vector<Shape> before = parameters_.shapes();
  const std::vector<int> others = take_changed_model(call);
  held.resize(parameters_.count());
  for (std::size_t index = 0; index < before.size(); ++index) {
    if (before[index].sizes != parameters_.shapes()[index].sizes) held[index] = {};
  }
  for (const int index : others) {
    const at::Tensor gradient = std::exchange(parameters_.tensor(index).mutable_grad(), {});
    held[index] = {.defined = gradient.defined(), .extra = gradient, .claim = gradient};
  }
}

void ReplicaState::advance(const std::function<void()>& part, const Call& call) {
  try {
    if (!step_->is_open) explaining_skips([&] { open(call); });
  } catch (...) {
    step_.reset();
    throw;
  }
  std::exception_ptr failure;
  try {
    part();
    for (std::size_t term = 0; step_->done == step_->micro_batches && term < step_->given.size();
         ++term) {
      if (std::abs(step_->given[term] - step_->declared[term]) > 1e-6 * step_->declared[term]) {
        throw Error(concat("the weights of the micro-batches add up to ", join(step_->given),
                           " at ", call.place(), ", but begin_step() was given ",
                           join(step_->declared)));
      }
    }
  } catch (...) {
    failure = std::current_exception();
  }
  if (!failure && step_->done < step_->micro_batches) return random_.start(steps_, 1 + step_->done);

  Step step = *std::exchange(step_, std::nullopt);
  explaining_skips([&] {
    try {
      const Span span(group_, "reduce");
      graph_collectives_seen_ = group_.state().graph_collectives_run;
      Reducer::Outcome outcome = reducer_->finish();
      exposure_.judge(group_.state(), call);
      const Verdict verdict = close(step, outcome, failure != nullptr, call);
      commit(std::move(step), std::move(outcome), verdict, call);
    } catch (...) {
      // Closing may fail as a result, but the first error is the cause.
      if (failure) std::rethrow_exception(failure);
      throw;
    }
  });
}

bool ReplicaState::has_graph_collectives() const {
  const GroupState& group = group_.state();
  return group.graph_collectives_alive > 0 ||
         group.graph_collectives_run != graph_collectives_seen_;
}

void ReplicaState::run_micro_batch(const std::vector<Term>& terms, bool retain_graph,
                                   const Call& call) {
  Step& step = *step_;
  const bool last = ++step.done == step.micro_batches;
  if (terms.empty()) return;
  check_weights(weights_of(terms), call);
  if (terms.size() != step.declared.size()) {
    throw Error(concat("backward() at ", call.place(), " has ", terms.size(),
                       " loss terms, but begin_step() was given ", step.declared.size(),
                       " weights"));
  }
  if (step.done > 1 && model_has_changed()) {
    throw Error(concat("at ", call.place(),
                       ", a parameter was added, changed or unfrozen within a "
                       "step: do so before begin_step()"));
  }
  const Factor scale = guard_.scale();
  std::vector<SeededLoss> losses;
  for (std::size_t term = 0; term < terms.size(); ++term) {
    const auto& [loss, weight] = terms[term];
    if (weight > 0 && (!loss.defined() || loss.numel() != 1)) {
      throw Error(concat("backward() at ", call.place(),
                         " needs a mean loss with one element, not ",
                         loss.defined() ? concat("shape ", loss.sizes()) : "an undefined tensor"));
    }
    step.given[term] += weight;
    step.had_samples = step.had_samples || weight > 0;
    if (step.totals[term] > 0) {
      losses.push_back({loss, scale.on_host * weight / step.totals[term], scale.on_device});
    }
  }
  Factor of_gradients = step.loss_scale.defined() ? Factor() : guard_.inverse_scale();
  of_gradients.on_host *= take_out_rounding(losses);

  // Walking the graph takes time, so it is done only now and then.
  if (check_.enabled() && (steps_with_this_model_ < 3 || steps_with_this_model_ % 100 == 0)) {
    outside_parameters_.note(leaves_under(losses), parameters_);
  }
  if (last && steps_with_this_model_ % 100 == 2) exposure_.look(group_.state(), exchange(), losses);
  if (step.micro_batches > 1 && group_.state().graph_collectives_alive > 0) {
    warn_once(warned_.accumulation, [&] {
      return concat(
          "SyncBatchNorm and gather_with_grad() see one micro-batch at a time, so the step at ",
          call.place(), " differs from one on the whole batch");
    });
  }
  const Span span(group_, "backward");
  reducer_->collect([&] { run_backward(group_.state(), losses, retain_graph); }, of_gradients,
                    /*may_send=*/last && !has_graph_collectives());
}

}  // namespace allstep::detail
