#pragma once

#include <allstep/detail/stateful.h>
#include <allstep/group.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace allstep {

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
class DistributedSampler : public detail::Stateful {
 public:
  using Indices = std::vector<std::int64_t>;

  DistributedSampler(const Group& group, std::int64_t size, const SamplerOptions& options);
  DistributedSampler(int rank, int ranks, std::int64_t size, const SamplerOptions& options);

  std::int64_t steps_per_epoch() const { return steps_; }

  /// This rank's share of each batch of an epoch, counted from 0, less those that seek() passed.
  std::vector<Indices> epoch(std::int64_t epoch) const;

  /// Leaves out the job's first `steps` batches. Checkpoints::resume() does so if it is tracked.
  /// Copies of the sampler, such as a data loader's, follow.
  void seek(std::int64_t steps);
  /// The first epoch that has batches left.
  std::int64_t first_epoch() const;

  /// What torch::data::make_data_loader() needs. Each pass over the loader is the next epoch, and
  /// the loader's own batch size is not used.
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

 private:
  struct Start {
    std::int64_t step = 0;
    std::int64_t seeks = 0;
  };

  Dict settings() const;

  int rank_;
  int ranks_;
  std::int64_t size_;
  SamplerOptions options_;
  std::int64_t steps_ = 0;
  std::shared_ptr<Start> start_ = std::make_shared<Start>();
  std::int64_t seeks_seen_ = 0;
  std::int64_t passes_ = 0;
  std::vector<Indices> pass_;
  std::size_t position_ = 0;
};

}  // namespace allstep
