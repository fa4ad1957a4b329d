// The end of a step: the ranks agree on how it went, and then make it count.

#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "runtime/step/ballot.h"
#include "runtime/step/replica_state.h"

namespace allstep::detail {
namespace {

constexpr int kStepsWithoutGradient = 3;

/// What closing a step tells of each rank.
enum Report : std::uint8_t { HadSamples = 1, NotFinite = 2, Failed = 4 };

std::vector<int> ranks_with(Report flag, std::span<const std::uint8_t> reports) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    if ((reports[rank] & flag) != 0) ranks.push_back(rank);
  }
  return ranks;
}

bool is_finite_on_host(const Buckets& buckets) {
  const std::vector<at::Tensor>& magnitudes = buckets.magnitudes();
  return buckets.first_not_finite() < 0 &&
         (magnitudes.empty() || std::isfinite(at::stack(magnitudes).max().item<double>()));
}

}  // namespace

ReplicaState::Verdict ReplicaState::close(Step& step, const Reducer::Outcome& outcome, bool failed,
                                          const Call& call) {
  GroupState& group = group_.state();
  const bool finite = !group_.device().is_cpu() || is_finite_on_host(outcome.buckets);
  std::vector<std::uint8_t> own_report(group_.size());
  own_report[group_.rank()] =
      (step.had_samples ? HadSamples : 0) | (finite ? 0 : NotFinite) | (failed ? Failed : 0);
  if (group_.size() > 1) step.outside.add(outcome.claims);
  const bool has_a_say =
      step.had_samples || std::ranges::all_of(step.totals, [](double sum) { return sum == 0; });

  group.samplers.declare_for_step();
  Ballot ballot;
  const auto uses = ballot.add_numbers(outcome.buckets.uses());
  const auto reports = ballot.add_numbers(own_report);
  const auto any_gradient =
      ballot.add_flag(std::ranges::any_of(outcome.arrivals, [](int when) { return when > 0; }));
  const auto needs_plan = ballot.add_flag(!outcome.full_after.empty());
  const auto settings = ballot.add_digest(group.settings.digest());
  const auto outside =
      ballot.add_digest(has_a_say ? std::optional(step.outside.digest()) : std::nullopt);
  const auto weights = ballot.add_digest(check_.take_digest());
  ballot.cast(group, labelled(call, "end of a step"));

  check_.close_step();
  if (ballot.differs(weights)) check_.suspect();
  if (const auto ids = group.ids_of(ranks_with(Failed, ballot.highest(reports))); !ids.empty()) {
    if (!failed) group.blame(ids[0]);
    throw PeerError(ids[0], concat("the step at ", call.place(), " failed on ", name_ranks(ids),
                                   ", so it left no gradients"));
  }
  group.withdraw_blame();
  if (ballot.differs(settings)) group.settings.check(group_, call);
  if (ballot.differs(outside)) step.outside.require_agreement(group_, parameters_, has_a_say, call);
  return {.uses = {ballot.highest(uses).begin(), ballot.highest(uses).end()},
          .with_samples = ranks_with(HadSamples, ballot.highest(reports)),
          .not_finite = ranks_with(NotFinite, ballot.highest(reports)),
          .any_gradient = ballot.any(any_gradient),
          .needs_plan = ballot.any(needs_plan)};
}

bool ReplicaState::guard(const Step& step, const Reducer::Outcome& outcome, const Verdict& verdict,
                         const Call& call) {
  const FiniteGuard::Step which{steps_ + 1, !verdict.with_samples.empty(), call};
  if (group_.device().is_cpu() || !guard_.checks()) {
    const int first = outcome.buckets.first_not_finite();
    guard_.record(which, verdict.not_finite, first >= 0 ? parameters_.name(first) : "");
    return verdict.not_finite.empty();
  }
  guard_.record_later(which, outcome.buckets.read_finite_flags(verdict.uses));
  if (step.gated || (guards_stock_updates_ && !guard_.skips())) return true;
  guard_.catch_up();  // Nothing will keep the next update from using the gradients.
  return guard_.last_ranks().empty();
}

void ReplicaState::commit(Step step, Reducer::Outcome outcome, const Verdict& verdict,
                          const Call& call) {
  group_.state().samplers.end_step(number_, step.micro_batches, step.totals);
  last_step_.weights = std::move(step.totals);
  const bool applies = guard(step, outcome, verdict, call);
  std::vector<int> used;
  for (int index = 0; applies && index < parameters_.count(); ++index) {
    if (verdict.uses[index] != Buckets::Unused) used.push_back(index);
  }
  if (applies) outcome.buckets.add_spills(group_, verdict.uses);
  for (const int index : used) gradients_.publish(index);
  if (step.loss_scale.defined() && !used.empty()) divide_gradients(step.loss_scale, used, call);

  if (verdict.needs_plan) reducer_->plan(outcome, labelled(call, "when buckets leave"));
  if (!verdict.with_samples.empty()) {
    const int first = verdict.with_samples[0];
    if (applies && exchange().overlaps())
      order_.adapt(outcome.arrivals, first, exchange().sharded(), call);
    if (options_.sync_buffers && group_.size() > 1) {
      sync_buffers(group_, model_.buffers(), first, step.had_samples, labelled(call, "buffers"));
    }
    steps_without_gradient_ = verdict.any_gradient ? 0 : steps_without_gradient_ + 1;
  }
  if (steps_without_gradient_ >= kStepsWithoutGradient) {
    warn_once(warned_.no_gradient, [&] {
      return concat("for ", kStepsWithoutGradient, " steps the loss at ", call.place(),
                    " has reached no parameter of the Replica on any rank, so nothing is trained: "
                    "is it detached, computed without gradients, or from another model?");
    });
  }
  ++steps_;
  ++steps_with_this_model_;
  updated_ = plain_backward_ = false;
  random_.start(steps_, 0);
  if (!hears_of_updates()) prepare_for_update(call);

  // Only now is there the gradient that one process would have accumulated.
  for (const int index : used) {
    if (verdict.any_gradient) run_post_accumulate_hooks(parameters_.tensor(index));
  }
}

}  // namespace allstep::detail
