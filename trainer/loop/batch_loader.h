#pragma once

#include <allstep/sampler.h>
#include <c10/core/Event.h>

#include <mutex>
#include "runtime/api/internal.h"
#include "trainer/data/prefetcher.h"
#include "trainer/loop/job.h"

namespace allstep::trainer {

/// What one rank works on in one step.
struct Share {
  /// The micro-batch with these of the `indices`, or null if all of them are skipped. If the share
  /// was cut otherwise, they are loaded again.
  const Batch* micro_batch(detail::SampleRange samples) const;
  /// Loads that micro-batch again in any case.
  const Batch* reload(detail::SampleRange samples) const;

  std::vector<std::int64_t> indices;
  std::vector<Batch> micro_batches;         ///< None is empty, unless the task is collective.
  std::vector<detail::SampleRange> ranges;  ///< Where each of them lies among the indices.
  std::vector<std::int64_t> loaded;         ///< The indices of their samples.
  std::map<std::int64_t, std::string> skipped;
  std::optional<c10::Event> copied;
  double seconds_waited = 0;  ///< How long the loop waited for this share.

  detail::MicroBatcher* batcher = nullptr;  ///< What has cut it, unless train.accumulate has.
  /// Loads some of the indices as one micro-batch, while the share's loader lives.
  std::function<Share(std::vector<std::int64_t>)> load_again;
  mutable std::map<detail::SampleRange, std::vector<Batch>> loaded_again;
};

/// One pass over a split: loads this rank's shares ahead of time, and brings them to the device.
class BatchLoader {
 public:
  /// An epoch of training, counted from 0, without its first `passed` steps.
  BatchLoader(const TrainerJob& job, const DistributedSampler& sampler, std::int64_t epoch,
              std::int64_t passed);
  /// A split in order, in steps of one micro-batch.
  BatchLoader(const TrainerJob& job, Split split);

  /// One sampler serves all epochs, since it keeps the ranks' measured shares.
  static DistributedSampler training_sampler(const TrainerJob& job);

  bool empty() const { return position_ == sampler_.steps_per_epoch(); }
  /// The samples, of all ranks, in the steps before the next.
  std::int64_t samples_passed() const { return samples_before(position_); }

  /// Collective, so that all ranks throw if one cannot load its share. The tensors are ready on the
  /// current stream.
  Share next();

 private:
  BatchLoader(const TrainerJob& job, Split split, DistributedSampler sampler, std::int64_t epoch,
              std::int64_t passed, std::int64_t micro_batches);

  std::int64_t samples_before(std::int64_t step) const;
  std::int64_t count_micro_batches(std::int64_t step, std::int64_t own_samples) const;
  Share load(std::int64_t step) const;
  Share load(std::vector<std::int64_t> indices,
             const std::vector<detail::SampleRange>& ranges) const;

  const TrainerJob& job_;
  Split split_;
  DistributedSampler sampler_;
  std::shared_ptr<detail::EpochOrder> order_;
  std::int64_t epoch_;
  std::int64_t micro_batches_;
  std::uint64_t seed_;
  std::int64_t position_;
  detail::EpochIterator cursor_;
  mutable std::mutex stream_mutex_;  ///< A stream has one reader at a time.
  Prefetcher<Share> prefetcher_;
};

}  // namespace allstep::trainer
