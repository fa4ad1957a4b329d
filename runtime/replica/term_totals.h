#pragma once

#include <allstep/group.h>

#include "runtime/comm/fused_all_reduce.h"
#include "runtime/loss/shares.h"
#include "runtime/replica/loss_history.h"

namespace allstep::detail {

/// What the terms that were read add up to over the ranks, and so each term's share.
///
/// Under accumulation the totals are not known before the last micro-batch. Each mean is then
/// divided by an assumed total, and the gradients are corrected by one factor at the end. That is
/// exact as long as the terms' counts stay in proportion, and refused if they do not.
class TermTotals {
 public:
  struct Accumulation {
    /// How many micro-batches there will be for each of those that have been tallied.
    double rounds = 1;
    /// The totals of the means, if they have been declared.
    std::vector<double> declared;
    /// Whether all micro-batches have been tallied.
    bool is_counted = false;
    /// Whether a step that is refused comes again as one that is counted.
    bool can_be_counted = false;

    bool knows_totals() const { return is_counted || !declared.empty(); }
  };

  /// Collective if a count lies on a device. `tallied` is what this rank has put into the totals.
  TermTotals(const Group& group, LossHistory& history, std::vector<TermTotal> totals,
             const TermLists& tallied, std::optional<Accumulation> accumulation, const Call& call);

  /// Why the step cannot be exact, as all ranks know from its first micro-batches.
  std::optional<Refusal> refusal() const;
  /// A share for each term. Call it once for each micro-batch.
  std::variant<std::vector<Share>, Refusal> shares_of(const Reading& reading, bool is_first);
  /// Makes the step fail unless it needs no factor at its end.
  void forbid_factor() { forbids_factor_ = true; }
  bool accumulates() const { return accumulation_.has_value(); }
  bool has_sum() const;

  void add_fields(FusedAllReduce& all);
  /// Collective if a count lies on a device, and may throw on all ranks. Returns what the gradients
  /// must be divided by, or an undefined tensor.
  at::Tensor close(const FusedAllReduce& all, const Call& call);
  /// Sets the weights: the total of each term that depends on samples.
  void report(LastStep& result) const;

 private:
  bool is_mean(std::size_t slot) const { return totals_[slot].role == Role::Mean; }
  /// The slots of the terms that are not counted once.
  std::vector<std::size_t> reported_slots() const;
  /// Collective. The sums of `counts` over the ranks, as a vector on the device.
  at::Tensor sum_on_device(const std::vector<Count>& counts, const Call& call) const;
  void assume_totals();
  Share share_of_mean(const LossTerm& term, std::size_t slot) const;

  const Group& group_;
  LossHistory& history_;
  std::vector<TermTotal> totals_;
  std::optional<Accumulation> accumulation_;
  /// A mean whose shares the penalties take too, so that one factor serves both.
  std::optional<std::size_t> leader_;

  at::Tensor on_device_;  ///< The totals of all slots, if a count lies there.
  /// What the counts are divided by. A slot uses the second if its total lies on the device.
  std::vector<double> divisors_;
  at::Tensor divisors_on_device_;

  std::vector<Count> own_counts_;  ///< Of this rank's micro-batches so far.
  bool forbids_factor_ = false;
  FusedAllReduce::Doubles counts_field_{};
  FusedAllReduce::Flag on_device_field_{};
  FusedAllReduce::Flag forbids_field_{};
};

}  // namespace allstep::detail
