#pragma once

#include <allstep/replica.h>

#include <exception>

#include "runtime/replica/loss_weights.h"
#include "runtime/replica/micro_batch.h"
#include "runtime/replica/term_totals.h"

namespace allstep::detail {

/// The losses of one step: how much each counts, and the global loss that they make.
///
/// If all ranks give weights, and know their totals, those are obeyed. Otherwise the terms are read
/// from the graphs. Either way the ranks agree within the step's two collectives on the host.
class StepLoss {
 public:
  StepLoss(ReplicaState& replica, const std::optional<Declaration>& declaration);

  /// Takes this rank's next micro-batch, which must outlive its backward. An error in it is kept
  /// for weigh(), so that the rank still joins the collectives.
  void read(const MicroBatch& micro_batch, const Call& call);
  /// Before the step opens: notes the counts of a micro-batch that will be computed again.
  void count_ahead(const MicroBatch& micro_batch, const Call& call);
  bool has_samples() const;
  /// This rank's part of the step, in any unit that is the same on all ranks.
  double work() const;

  // Before the first micro-batch, and before each one that is a mean by itself.
  void add_fields(FusedSum& sum);
  /// Collective. Throws on all ranks if their losses make no global one.
  void take_totals(const FusedSum& sum, const Call& call);

  /// Whether the step may end by dividing `.grad`, which must then hold nothing else.
  bool may_divide() const { return terms_ && terms_->accumulates(); }
  void forbid_division();

  /// Adds the micro-batch to the global loss. While the result lives, backward from its seeds gives
  /// this rank's part of the gradient.
  std::unique_ptr<ScaledBranches> weigh(bool is_last, const Call& call);
  /// Throws unless the given weights have added up to the declared ones.
  void check_declared_totals(const Call& call) const;
  bool had_samples() const { return had_samples_; }
  bool any_rank_had_samples() const { return any_samples_; }

  void add_fields(FusedAllReduce& all);
  /// Collective, and may throw on all ranks. Returns what `.grad` must be divided by, if anything.
  at::Tensor close(const FusedAllReduce& all, const Call& call);
  LastStep& result() { return result_; }

 private:
  struct OpeningFields {
    WeightFields weights;
    FusedSum::Field to_read, without_fallback, with_loss, with_constant, with_obstacles;
    FusedSum::Field accumulating, micro_batches, counted_ahead;
    FusedSum::Fields tally;
  };

  bool reads() const;
  bool can_count_ahead() const;
  bool has_constant_loss() const;
  /// What this rank adds to the totals of the given weights.
  std::vector<double> weights_to_sum() const;
  void set_options();
  TermLists terms_to_tally() const;
  /// Reads the losses as means with the weight that they have, or else with `weight`.
  void read_with_weight(double weight);
  std::optional<Refusal> settle_terms(const FusedSum& sum, const Call& call);
  void add_to_weights(const std::vector<double>& totals);
  std::vector<Share> shares_of_given(const Call& call);
  std::vector<Share> shares_of_read(const Call& call);
  void complain(const Refusal& refusal, const Call& call);

  ReplicaState& replica_;
  const Group& group_;
  const std::optional<Declaration>& declared_;
  ReadOptions options_;

  const MicroBatch* micro_batch_ = nullptr;
  std::vector<LabelledLoss> losses_;
  Reading reading_;
  std::vector<std::vector<LossTerm>> counted_ahead_;
  std::exception_ptr read_failure_;
  bool is_tallied_ = false;  ///< Whether the ranks have agreed with this micro-batch in hand.

  std::optional<OpeningFields> opening_;
  std::vector<double> totals_;  ///< What given weights are divided by, unless there are `terms_`.
  std::optional<TermTotals> terms_;
  bool falls_back_ = false;
  bool uses_declared_ = false;
  std::vector<double> given_;  ///< This rank's weights so far.
  bool had_samples_ = false;
  bool any_samples_ = false;
  bool any_loss_ = false;

  LossSum loss_;
  std::string complaint_;
  List claims_;
  FusedAllReduce::Doubles loss_field_{};
  FusedAllReduce::Flag unknown_field_{};
  FusedAllReduce::Flag on_device_field_{};
  FusedAllReduce::Flag speaks_field_{};
  LastStep result_;
};

}  // namespace allstep::detail
