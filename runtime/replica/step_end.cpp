// The end of a Step: closing it and committing it.

#include <algorithm>

#include "collectives/diagnosis.h"
#include "common/text.h"
#include "runtime/data/samplers_in_use.h"
#include "runtime/replica/buffer_check.h"
#include "runtime/replica/buffer_sync.h"
#include "runtime/replica/replica_state.h"
#include "runtime/replica/step.h"
#include "runtime/replica/verified_step.h"

namespace allstep::detail {
namespace {

constexpr int kStepsWithoutGradient = 3;

/// What closing a step tells of each rank.
enum RankFlag : std::uint8_t { HadSamples = 1, NotFinite = 2, Failed = 4, Repeats = 8 };

std::vector<int> ranks_with(RankFlag flag, std::span<const std::uint8_t> flags) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(flags); ++rank) {
    if ((flags[rank] & flag) != 0) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

Step::Summary Step::close(const Reducer::Outcome& outcome, const Call& call) {
  Comm& comm = group_.state();
  const bool finite = !group_.device().is_cpu() || outcome.buckets.are_finite_on_host();
  std::vector<std::uint8_t> own_flags(group_.size());
  own_flags[group_.rank()] = (loss_.had_samples() ? HadSamples : 0) | (finite ? 0 : NotFinite) |
                             (repeats_   ? Repeats
                              : failure_ ? Failed
                                         : 0);
  if (group_.size() > 1) external_.add(outcome.external_grads);
  if (!outcome.external_grads.empty()) loss_.forbid_division();
  const bool has_a_say = loss_.had_samples() || !loss_.any_rank_had_samples();
  SamplersInUse::of(comm).declare_for_step();
  SharedSettings& shared = SharedSettings::of(comm);

  const bool compares_buffers = loss_.had_samples() && !failure_ && replica_.options.sync_buffers &&
                                replica_.check.is_thorough();
  const BufferCheck own_buffers =
      compares_buffers ? BufferCheck(replica_.model.module().compared_buffers()) : BufferCheck();

  FusedAllReduce all;
  const auto uses = all.add_numbers(outcome.buckets.uses());
  const auto flags = all.add_numbers(own_flags);
  const auto any_gradient =
      all.add_flag(std::ranges::any_of(outcome.arrivals, [](int when) { return when > 0; }));
  const auto needs_plan = all.add_flag(!outcome.full_after.empty());
  const auto has_drawn = all.add_flag(replica_.rng.has_drawn());
  const auto settings = all.add_digest(shared.digest());
  const auto external =
      all.add_digest(has_a_say ? std::optional(external_.digest()) : std::nullopt);
  const auto parameters = all.add_digest(replica_.check.take_digest());
  const auto buffers = all.add_digest(own_buffers.digest());
  loss_.add_fields(all);
  all.run(comm, replica_.labelled(call, "end of a step"));

  replica_.check.close_step();
  if (all.differs(parameters)) replica_.check.suspect();
  if (const auto failed = comm.global_ranks(ranks_with(Failed, all.highest(flags)));
      !failed.empty()) {
    if (!failure_ || repeats_) comm.blame(failed[0]);
    throw PeerError(failed[0], concat("the step at ", call.place(), " failed on ",
                                      name_ranks(failed), ", so it left no gradients"));
  }
  comm.withdraw_blame();
  if (all.differs(settings)) shared.check(group_, call);
  if (!ranks_with(Repeats, all.highest(flags)).empty()) throw RepeatStep();
  if (all.differs(buffers)) own_buffers.verify(group_, call);
  if (all.differs(external)) {
    external_.require_agreement(group_, replica_.model.parameters(), has_a_say, call);
  }
  return {.uses = {all.highest(uses).begin(), all.highest(uses).end()},
          .with_samples = ranks_with(HadSamples, all.highest(flags)),
          .not_finite = ranks_with(NotFinite, all.highest(flags)),
          .any_gradient = all.any(any_gradient),
          .needs_plan = all.any(needs_plan),
          .has_drawn = all.any(has_drawn),
          .divisor = loss_.close(all, call)};
}

bool Step::check_finite(const Reducer::Outcome& outcome, const Summary& summary, const Call& call) {
  GradScaler& scaler = replica_.scaler;
  const GradScaler::Step which{replica_.steps + 1, !summary.with_samples.empty(), call};
  const auto in_shards = sharded_ != nullptr && scaler.checks() ? sharded_->find_not_finite()
                                                                : ShardedParameters::NotFinite();
  if (group_.device().is_cpu() || !scaler.checks()) {
    const int first = outcome.buckets.first_not_finite();
    std::vector<int> ranks;
    std::ranges::set_union(summary.not_finite, in_shards.ranks, std::back_inserter(ranks));
    scaler.record(which, ranks,
                  first >= 0 ? replica_.model.parameters().name(first) : in_shards.parameter);
    return ranks.empty();
  }
  const at::Tensor flags = outcome.buckets.read_finite_flags(summary.uses);
  for (const int rank : in_shards.ranks) flags[rank].fill_(1);
  scaler.record_later(which, flags);
  if (all_take_found_inf_ ||
      (replica_.update.guards_stock_optimizer() && !scaler.skips() && in_shards.ranks.empty()))
    return true;
  scaler.catch_up();  // Nothing will keep the next update from using the gradients.
  return scaler.last_ranks().empty();
}

std::vector<at::Tensor> Step::commit_sharded(bool applies, const Summary& summary) {
  if (sharded_ == nullptr) return {};
  if (!applies) {
    sharded_->drop_step(/*clears_grad=*/true);
    return {};
  }
  std::vector<at::Tensor> divisors{loss_scale_, summary.divisor};
  std::erase_if(divisors, std::not_fn(&at::Tensor::defined));
  return sharded_->commit_step(divisors, summary.with_samples);
}

void Step::commit(Reducer::Outcome outcome, const Summary& summary, const Call& call) {
  Reducer& reducer = replica_.reducer;
  const Parameters& parameters = replica_.model.parameters();
  SamplersInUse::of(group_.state()).end_step(driver_ != nullptr ? 1 : done_);
  replica_.last_step = std::move(loss_.result());
  replica_.losses.end_step(replica_.last_step.loss);
  const bool applies = check_finite(outcome, summary, call);

  const std::vector<int> used =
      applies ? reducer.publish(group_, outcome, summary.uses) : std::vector<int>();
  replica_.check.notice_gradients();
  for (const at::Tensor& divisor : {loss_scale_, summary.divisor}) {
    if (divisor.defined() && !used.empty()) replica_.update.divide(divisor, used, call);
  }
  const std::vector<at::Tensor> used_shards = commit_sharded(applies, summary);

  if (summary.needs_plan) reducer.plan(outcome, replica_.labelled(call, "when buckets leave"));
  if (!summary.with_samples.empty()) {
    const int first = summary.with_samples[0];
    if (applies && reducer.exchange().overlaps()) {
      reducer.order().adapt(outcome.arrivals, first, reducer.exchange().sharded(), call);
    }
    if (replica_.options.sync_buffers && group_.size() > 1) {
      sync_buffers(group_, replica_.model.module().buffers(), first, loss_.had_samples(),
                   replica_.labelled(call, "buffers"));
    }
    replica_.steps_without_gradient = summary.any_gradient || !used_shards.empty() || !applies
                                          ? 0
                                          : replica_.steps_without_gradient + 1;
  }
  if (replica_.steps_without_gradient >= kStepsWithoutGradient) {
    replica_.warn_once("no gradient", [&] {
      return concat("for ", kStepsWithoutGradient, " steps the loss at ", call.place(),
                    " has reached no parameter of the Replica on any rank, so nothing is trained: "
                    "is it detached, computed without gradients, or from another model?");
    });
  }

  replica_.has_begun_another = false;
  replica_.rng.end_step(++replica_.steps, summary.has_drawn);
  replica_.update.notice_step(call);
  verify_step(replica_, used, applies, call);
  // Only now is there the gradient that one process would have accumulated.
  for (const int index : used) {
    if (summary.any_gradient) run_post_accumulate_hooks(parameters.tensor(index));
  }
  std::ranges::for_each(used_shards, run_post_accumulate_hooks);
}

}  // namespace allstep::detail
