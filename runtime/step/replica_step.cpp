#include <allstep/gather.h>
#include <allstep/trace.h>

#include <algorithm>
#include <cmath>

#include "collectives/diagnosis.h"
#include "common/text.h"
#include "runtime/step/buffer_sync.h"
#include "runtime/step/replica_state.h"

namespace allstep::detail {
namespace {

constexpr std::size_t kMostTerms = 32;

/// What opening a step sums over the ranks. The terms' weights follow.
enum Opening : std::uint8_t {
  RanksWithTerms,
  Terms,
  SquaredTerms,
  RanksWithNewParameters,
  Weights
};

/// What closing a step tells of each rank.
enum Report : std::uint8_t { HadSamples = 1, NotFinite = 2, Failed = 4 };

bool is_weight(double weight) { return weight >= 0 && std::isfinite(weight); }

void check_weights(const std::vector<double>& weights, const Call& call) {
  if (weights.size() > kMostTerms) {
    throw Error(concat("the step at ", call.place(), " has ", weights.size(),
                       " loss terms, and the limit is ", kMostTerms,
                       ": add up those that share a weight"));
  }
  if (!std::ranges::all_of(weights, is_weight)) {
    throw Error(concat("the weights at ", call.place(),
                       " must be finite and not negative, but are ", join(weights)));
  }
}

std::vector<double> weights_of(const std::vector<Term>& terms) {
  std::vector<double> weights;
  weights.reserve(terms.size());
  for (const Term& term : terms) weights.push_back(term.weight);
  return weights;
}

std::vector<int> ranks_with(Report flag, std::span<const std::uint8_t> reports) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    if ((reports[rank] & flag) != 0) ranks.push_back(rank);
  }
  return ranks;
}

[[noreturn]] void refuse_term_counts(const Group& group, std::size_t mine, const Call& call) {
  std::vector<std::int64_t> counts;
  for (const Value& count : gather_each(group, mine, call)) {
    counts.push_back(count.as<std::int64_t>());
  }
  throw Error(concat("the ranks have different numbers of loss terms at ", call.place(), " (",
                     join(counts), "): give a term that a rank lacks a weight of 0"));
}

/// Runs `action`, and says what to do if this rank's step met a peer's collective in the model.
template <typename Action>
void explaining_skips(const Action& action) {
  try {
    action();
  } catch (const MismatchError& error) {
    if (!error.in_model()) throw;
    throw MismatchError(concat(error.what(),
                               "\nWith SyncBatchNorm or gather_with_grad() no rank can skip(): one "
                               "without samples runs forward on an empty batch, and backward() "
                               "with that loss and a weight of 0."),
                        error.calls());
  }
}

}  // namespace

void ReplicaState::begin_step(const std::vector<double>& weights, int micro_batches,
                              const Call& call) {
  require_between_steps("begin_step()", call);
  explaining_skips([&] {
    open(weights, micro_batches, call);
    advance(
        [&] {
          check_weights(weights, call);
          if (micro_batches < 0) {
            throw Error(
                concat("the step at ", call.place(), " has ", micro_batches, " micro-batches"));
          }
        },
        call);
  });
}

void ReplicaState::backward(const std::vector<Term>& terms, const Call& call) {
  explaining_skips([&] {
    if (!step_) open(weights_of(terms), 1, call);
    advance([&] { run_micro_batch(terms, call); }, call);
  });
}

void ReplicaState::require_between_steps(const char* action, const Call& call) const {
  if (!step_) return;
  throw Error(concat(action, " at ", call.place(), " comes within a step: rank ", group_.rank(),
                     " has run ", step_->done, " of its ", step_->micro_batches, " micro-batches"));
}

// Bad arguments count as nothing here, and are refused once the step is open, so that all ranks
// throw.
void ReplicaState::open(const std::vector<double>& weights, int micro_batches, const Call& call) {
  const std::size_t terms = weights.size() <= kMostTerms ? weights.size() : 0;
  std::vector<double> sums(Weights + kMostTerms);
  sums[RanksWithTerms] = terms > 0;
  sums[Terms] = static_cast<double>(terms);
  sums[SquaredTerms] = static_cast<double>(terms * terms);
  sums[RanksWithNewParameters] = reducer_.needs_layout();
  for (std::size_t term = 0; term < terms; ++term) {
    if (is_weight(weights[term])) sums[Weights + term] = weights[term];
  }
  gradients_.check_unchanged(call);
  group_.state().samplers.declare_for_step();
  const auto digest = static_cast<std::int64_t>(group_.state().settings.digest() >> 1);
  const auto digests = group_.state().reduce<std::int64_t>({digest, -digest}, ReduceOp::Max,
                                                           labelled(call, "start of a step"));
  if (digests[0] != -digests[1]) group_.state().settings.check(group_, call);
  sums = group_.state().reduce(std::move(sums), ReduceOp::Sum, labelled(call, "start of a step"));
  // The counts are equal exactly if their variance is 0.
  if (sums[RanksWithTerms] * sums[SquaredTerms] != sums[Terms] * sums[Terms]) {
    refuse_term_counts(group_, terms, call);
  }

  if (sums[RanksWithNewParameters] > 0) order_.add_trainable(call);
  gradients_.make_addends();
  order_.apply(call);
  reducer_.open({.check_finite = options_.non_finite != NonFinite::Ignore,
                 .scale = 1 / loss_scale_,
                 .call = labelled(call, "gradients")});

  const auto agreed = static_cast<int>(sums[Terms] / std::max(sums[RanksWithTerms], 1.0));
  step_ = Step{.declared = weights,
               .given = std::vector<double>(weights.size()),
               .totals = {sums.begin() + Weights, sums.begin() + Weights + agreed},
               .micro_batches = micro_batches};
}

void ReplicaState::advance(const std::function<void()>& part, const Call& call) {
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
  if (!failure && step_->done < step_->micro_batches) return seed_generators(1 + step_->done);
  try {
    close(failure, call);
  } catch (...) {
    // Closing may fail as a result, but the first error is the cause.
    if (failure) std::rethrow_exception(failure);
    throw;
  }
}

bool ReplicaState::has_graph_collectives() const {
  const GroupState& group = group_.state();
  return group.graph_collectives_alive > 0 ||
         group.graph_collectives_run != graph_collectives_seen_;
}

void ReplicaState::run_micro_batch(const std::vector<Term>& terms, const Call& call) {
  Step& step = *step_;
  const bool last = ++step.done == step.micro_batches;
  if (terms.empty()) return;
  check_weights(weights_of(terms), call);
  if (terms.size() != step.declared.size()) {
    throw Error(concat("backward() at ", call.place(), " has ", terms.size(),
                       " loss terms, but begin_step() was given ", step.declared.size(),
                       " weights"));
  }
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
    if (step.totals[term] > 0) losses.push_back({loss, loss_scale_ * weight / step.totals[term]});
  }

  // Collectives in the graph would interleave with buckets in another order on each rank.
  const bool hold = has_graph_collectives();
  if (step.micro_batches > 1 && group_.state().graph_collectives_alive > 0 && group_.rank() == 0 &&
      !std::exchange(warned_of_accumulation_, true)) {
    warn(concat(
        "SyncBatchNorm and gather_with_grad() see one micro-batch at a time, so the step at ",
        call.place(), " differs from one on the whole batch"));
  }
  const Span span(group_, "backward");
  reducer_.collect([&] { run_backward(group_.state(), losses); }, last && !hold);
}

void ReplicaState::close(const std::exception_ptr& failure, const Call& call) {
  const Span span(group_, "reduce");
  Step step = *std::exchange(step_, std::nullopt);
  graph_collectives_seen_ = group_.state().graph_collectives_run;
  reducer_.flush();
  std::vector<std::uint8_t> news = reducer_.uses();
  news.resize(gradients_.count() + group_.size());
  news[gradients_.count() + group_.rank()] = (step.had_samples ? HadSamples : 0) |
                                             (reducer_.finite() ? 0 : NotFinite) |
                                             (failure ? Failed : 0);
  reducer_.join();
  news = group_.state().reduce(std::move(news), ReduceOp::Max, labelled(call, "end of a step"));
  const auto reports = std::span(news).subspan(gradients_.count());

  if (const std::vector<int> failed = ranks_with(Failed, reports); !failed.empty()) {
    throw PeerError(failed[0], concat("the step at ", call.place(), " failed on ",
                                      name_ranks(failed), ", so it left no gradients"));
  }
  group_.state().samplers.end_step(number_, step.micro_batches, step.totals);
  last_step_ = {std::move(step.totals), ranks_with(NotFinite, reports)};
  const std::vector<int>& culprits = last_step_.non_finite_ranks;
  if (!culprits.empty() && options_.non_finite == NonFinite::Stop) {
    const std::string& name = reducer_.non_finite_name();
    const std::string message =
        concat("step ", steps_ + 1, " at ", call.place(), " has a gradient that is not finite on ",
               name_ranks(culprits), name.empty() ? "" : ", first in ", name);
    if (culprits[0] == group_.rank()) throw Error(message);
    throw PeerError(culprits[0], message);
  }

  const std::vector<int> with_samples = ranks_with(HadSamples, reports);
  if (culprits.empty()) {
    reducer_.add_spills(group_, news);
    gradients_.publish(news, gradients_.form_after_step());
    if (!with_samples.empty()) order_.adapt(reducer_, with_samples[0], call);
  }
  if (!with_samples.empty()) {
    update_loss_scale(culprits.empty());
    if (options_.sync_buffers && group_.size() > 1) {
      sync_buffers(group_, model_.buffers(), with_samples[0], step.had_samples,
                   labelled(call, "buffers"));
    }
  }
  ++steps_;
  seed_generators(0);
}

}  // namespace allstep::detail
