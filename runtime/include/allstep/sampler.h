#pragma once

#include <allstep/detail/stateful.h>
#include <allstep/group.h>

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <vector>

namespace allstep {

namespace detail {
class Reading;
class SamplerProgress;
}  // namespace detail

struct SamplerOptions {
  std::int64_t batch_size = 1;  ///< Of all ranks together.
  bool shuffle = true;
  std::uint64_t seed = 0;
  bool drop_last = false;
  std::int64_t min_batch = 1;  ///< A last batch smaller than this joins the one before it.
  /// For each rank, its part of a batch in any unit. Empty: the same for all.
  std::vector<double> shares = {};
  /// For each sample, what it costs, such as its length. Shares are then of a batch's cost.
  at::Tensor costs = {};
  /// Moves the shares towards the ranks' measured speeds, up to twice what a rank began with.
  bool balance = false;
};

/// Splits each global batch among the ranks, without padding or repeating a sample.
///
/// Epoch e visits randperm(size) seeded with seed + e, as in PyTorch. Rank r takes positions r,
/// r + N, ... of each batch, unless the options ask for uneven shares; the batches stay the same.
/// All ranks get the same number of batches, so a share may be empty. A share is cut when it is
/// asked for, for the ranks that the group has by then.
///
/// Making one is not collective. A step, gather() or Metrics::compute() throws on all ranks if the
/// samplers that they have just used differ in their options, epoch or position. The sampler
/// follows the group's steps, so a checkpoint knows which batches are done.
class DistributedSampler : public detail::Stateful {
 public:
  using Indices = std::vector<std::int64_t>;

  DistributedSampler(const Group& group, std::int64_t size, const SamplerOptions& options);
  /// Without a group nothing is compared, and a checkpoint's step is the number of batches done.
  DistributedSampler(int rank, int ranks, std::int64_t size, const SamplerOptions& options);

  std::int64_t steps_per_epoch() const;

  /// Each rank's part of the batches to come. They add up to 1.
  std::vector<double> shares() const;

  /// This rank's share of each batch of an epoch, counted from 0, less those that seek() passed.
  std::vector<Indices> epoch(std::int64_t epoch) const;

  class Iterator {
   public:
    using value_type = Indices;
    using difference_type = std::ptrdiff_t;

    const Indices& operator*() const { return *share_; }
    Iterator& operator++();
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !share_; }

   private:
    friend DistributedSampler;

    std::shared_ptr<detail::Reading> reading_;
    std::optional<Indices> share_;
  };
  /// A loop over the sampler is a pass, like a data loader's. Unlike epoch() it makes one share at
  /// a time, so it starts at once and follows `balance` within the epoch.
  Iterator begin() const;
  static std::default_sentinel_t end() { return {}; }

  /// Leaves out the job's first `steps` batches. Checkpoints::resume() does so if it is tracked.
  /// Copies of the sampler, such as a data loader's, follow.
  void seek(std::int64_t steps);
  /// Chooses the epoch of a data loader's next pass, from which later ones count on.
  void set_epoch(std::int64_t epoch);
  /// The first epoch that has batches left.
  std::int64_t first_epoch() const;

  /// What torch::data::make_data_loader() needs. Each pass over the loader is the next epoch,
  /// unless the one before was dropped early and fed no step. The loader's own batch size is not
  /// used.
  struct BatchRequestType {
    std::vector<std::size_t> indices;
    /// The loader rejects an empty request, and may drop a short one on some ranks only.
    static std::size_t size() { return SIZE_MAX; }
    operator c10::ArrayRef<std::size_t>() const { return indices; }
  };
  void reset();
  std::optional<BatchRequestType> next(std::size_t unused_batch_size);

  void save_state(detail::StateWriter& writer) override;
  void load_state(const detail::StateReader& reader) override;
  void mark(std::int64_t step) override;
  void rewind() override;

  const std::shared_ptr<detail::SamplerProgress>& progress() const { return progress_; }

 private:
  std::shared_ptr<detail::SamplerProgress> progress_;
  std::shared_ptr<detail::Reading> reading_;
};

}  // namespace allstep
