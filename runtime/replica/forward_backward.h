#pragma once

#include <allstep/metrics.h>

#include <functional>
#include <optional>
#include <vector>

#include "runtime/data/micro_batcher.h"
#include "runtime/replica/micro_batch.h"

// The loops over the micro-batches of one share, for training and for evaluation.
namespace allstep::detail {

/// One rank's share of a batch, in any language, and how to compute its losses.
struct Workload {
  /// The micro-batches, as the loader has cut them. An empty share may have none.
  std::vector<SampleRange> ranges;
  /// What has cut them, if micro_batch_size has. All ranks have one of the same kind.
  MicroBatcher* batcher = nullptr;
  /// Without a batcher: whether any rank may have several micro-batches.
  bool accumulates = false;

  /// Runs forward. A `seed` is for the random generators that are not LibTorch's.
  std::function<MicroBatch(SampleRange samples, std::optional<std::uint64_t> seed)> compute;
  /// For fixed micro-batches: what tells the one that begins with this sample of the share from
  /// the others of its global batch, whichever rank has it.
  std::function<std::int64_t(std::int64_t sample)> key;
  /// Optional: Declaration::weights for these micro-batches.
  std::function<std::vector<double>(const std::vector<SampleRange>&)> weights;
  /// Called while the exception that fails the step on this rank is being handled. It may throw a
  /// better one.
  std::function<void()> on_failure = [] {};
};

/// Collective. Runs a whole step, as often as it takes: again if a rank has to cut its share finer,
/// or if the terms of the loss turn out to need their totals first.
void forward_backward(ReplicaState& replica, const Workload& work, const Call& call);

/// The loss of the last step, or NaN with a warning if the step could not tell it.
at::Tensor global_loss(ReplicaState& replica, const Call& call);

/// Calls `measure` once for each of a share's samples, in micro-batches. A call that runs out of
/// memory must leave no trace, since an automatic `batcher` has it made again on fewer samples.
void for_each_micro_batch(const Group& group, std::vector<SampleRange> ranges,
                          MicroBatcher* batcher, const std::function<void(SampleRange)>& measure,
                          const Call& call);

/// Adds all of a micro-batch's figures to `metrics`.
void add_figures(Metrics& metrics, const Figures& figures, const Call& call);

}  // namespace allstep::detail
