#pragma once

#include <allstep/detail/stateful.h>
#include <allstep/group.h>

#include <cstdint>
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
};

/// Splits each global batch among the ranks, without padding or repeating a sample.
///
/// Epoch e visits randperm(size) seeded with seed + e, as in PyTorch. Rank r takes positions r,
/// r + N, ... of each batch. All ranks get the same number of batches, so a share may be empty.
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

  /// This rank's share of each batch of an epoch, counted from 0, less those that seek() passed.
  std::vector<Indices> epoch(std::int64_t epoch) const;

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

  const std::shared_ptr<detail::SamplerProgress>& progress() const { return progress_; }

 protected:
  /// An epoch from its batch `first` on.
  std::vector<Indices> shares(std::int64_t epoch, std::int64_t first) const;

 private:
  int rank_;
  int ranks_;
  std::shared_ptr<detail::SamplerProgress> progress_;
  std::shared_ptr<detail::Reading> reading_;
  std::vector<Indices> pass_;
  std::size_t position_ = 0;
};

}  // namespace allstep
