#pragma once

#include <allstep/replica.h>

#include <exception>
#include <optional>

#include "runtime/context/sharded_parameters.h"
#include "runtime/reducer/reducer.h"
#include "runtime/replica/external_gradients.h"
#include "runtime/replica/step_loss.h"

namespace allstep::detail {

/// One step of a replica: open, backward for each micro-batch, close and commit.
///
/// Opening sums the ranks' counts, so that each backward can be seeded with its share of the
/// total. Closing tells all ranks which parameters were used and whether any rank had trouble, so
/// that all take the same decision. Both are small collectives on the host. Nothing outside the
/// buckets changes before the commit, so a step that is dropped leaves no trace but cleared
/// `.grad`.
class Step {
 public:
  Step(ReplicaState& replica, std::optional<Declaration> declaration);

  // An exception from these two means that the step could not be opened. Any later one is kept
  // for finish(), since this rank must still send its buckets.

  /// Collective if the Declaration is wrong or has no micro-batches.
  void begin(const Call& call);
  /// Collective the first time, and if the totals are not known.
  void backward(const MicroBatch& micro_batch, const Call& call);

  /// Between begin() and the first backward(): notes the counts of a micro-batch that will come.
  void count_ahead(const MicroBatch& micro_batch, const Call& call) {
    loss_.count_ahead(micro_batch, call);
  }
  /// Changes how many micro-batches are still to come, unless they were counted ahead.
  void redeclare(int remaining) { declared_->micro_batches = done_ + remaining; }

  /// Whether the last micro-batch has run, or one has failed.
  bool is_complete() const { return complete_; }
  /// For messages, such as "1 of its 4 micro-batches".
  std::string progress() const;

  /// Collective. Sums the gradients, and makes the step count unless it has failed on any rank.
  void finish(const Call& call);

 private:
  /// What all ranks know once the step is closed.
  struct Summary {
    std::vector<std::uint8_t> uses;  ///< A Buckets::Use for each parameter.
    std::vector<int> with_samples;
    std::vector<int> not_finite;
    bool any_gradient = false;
    bool needs_plan = false;
    bool has_drawn = false;  ///< From a default random generator.
    at::Tensor divisor;  ///< Of the gradients, if the step has learnt its total only at its end.
  };

  void open(const Call& call);
  std::vector<GradState> inspect_gradients();
  /// Collective. Returns the first rank with samples, whose `grads` then go for those without.
  int choose_source_rank(bool has_samples, std::vector<GradState>& grads, const Call& call);
  void sync_parameters(std::vector<GradState>& grads, const Call& call);

  /// Whether a collective of some model has run since the last step, or is still in a graph.
  bool has_graph_collectives() const;
  /// Collective. Serves the BatchNorm layers of ranks that are still in backward.
  void serve_backward(const Call& call);

  /// Runs `part`, and keeps its exception.
  void attempt(const std::function<void()>& part);
  void sum_weights(const Call& call);
  void run_backward(const MicroBatch& micro_batch, const Call& call);

  Summary close(const Reducer::Outcome& outcome, const Call& call);
  /// Returns false if the step is known to be skipped.
  bool check_finite(const Reducer::Outcome& outcome, const Summary& summary, const Call& call);
  /// Returns the sharded parameters that have got a gradient.
  std::vector<at::Tensor> commit_sharded(bool applies, const Summary& summary);
  void commit(Reducer::Outcome outcome, const Summary& summary, const Call& call);

  ReplicaState& replica_;
  const Group& group_;
  std::optional<Declaration> declared_;
  StepDriver* const driver_ = declared_ ? declared_->driver : nullptr;
  ShardedParameters* const sharded_;  ///< Null unless FSDP2 has some of the parameters.
  StepLoss loss_;
  int done_ = 0;  ///< Micro-batches.
  bool is_open_ = false;
  bool complete_ = false;
  std::exception_ptr failure_;
  bool repeats_ = false;  ///< Whether the failure is a RepeatStep.

  bool all_take_found_inf_ = false;  ///< Whether every rank's optimizer can skip a step by itself.
  at::Tensor loss_scale_;  ///< Defined if the buckets keep it until they have been summed.
  ExternalGradients external_;
};

}  // namespace allstep::detail
