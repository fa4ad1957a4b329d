#pragma once

#include <allstep/detail/loader_requests.h>
#include <allstep/detail/stateful.h>
#include <allstep/group.h>

#include <compare>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace allstep {

namespace detail {
class BatchPartitioner;
class CursorTracker;
class EpochIterator;
class ShareReader;
}  // namespace detail

/// The micro_batch_size that leaves a share whole until it does not fit into its rank's memory.
inline constexpr std::int64_t kAutoMicroBatchSize = -1;

struct SamplerOptions {
  std::int64_t batch_size = 1;  ///< Of all ranks together.
  bool shuffle = true;
  /// Unset, the seed follows rank 0's torch::manual_seed(), differs between samplers, and is taken
  /// from the checkpoint on a resume.
  std::optional<std::uint64_t> seed = {};
  bool drop_last = false;
  std::int64_t min_batch = 1;  ///< A last batch smaller than this joins the one before it.
  /// For each rank, its part of a batch in any unit. Empty: the same for all.
  std::vector<double> shares = {};
  /// For each sample, what it costs, such as its length. Shares are then of a batch's cost.
  at::Tensor costs = {};
  /// Moves the shares towards the ranks' measured speeds, up to twice what a rank began with.
  bool balance = false;
  /// Refuses, in the first steps, a loop that seems to take batches ahead of its steps while the
  /// sampler is tracked. Turn it off for a loop that only passes over its first batches.
  bool check_read_ahead = true;
  /// Cuts each global batch into micro-batches of this size, and deals those out to the ranks.
  /// Replica::forward_backward() then gives the same model on any ranks, dropout included. Or
  /// kAutoMicroBatchSize, or 0 to leave the shares whole.
  std::int64_t micro_batch_size = 0;
};

/// Splits each global batch among the ranks, without padding or repeating a sample.
///
/// Epoch e visits randperm(size) seeded with seed + e, as in PyTorch. Rank r takes positions r,
/// r + N, ... of each batch, unless the options ask for uneven shares; the batches stay the same.
/// All ranks get the same number of batches, so a share may be empty. A share is cut when it is
/// asked for, for the ranks that the group has by then.
///
/// Making one is collective if it shuffles without a seed. A step, gather() or Metrics::compute()
/// throws on all ranks if the samplers that they have just used differ in their options, epoch or
/// position. The sampler counts the batches that its iterators hand to the loop, so a checkpoint
/// knows which are done. Copies of a sampler share that position.
///
/// torch::data::make_data_loader() takes it as its sampler. The loader's batch size is not used.
class DistributedSampler : public detail::Stateful {
 public:
  using Indices = std::vector<std::int64_t>;
  class Epoch;
  class Iterator;

  DistributedSampler(const Group& group, std::int64_t size, const SamplerOptions& options,
                     const Call& call = {});

  std::int64_t steps_per_epoch() const;

  /// Each rank's part of the batches to come. They add up to 1.
  std::vector<double> shares() const;

  /// This rank's share of each batch of an epoch, counted from 0, less the batches that are done.
  Epoch epoch(std::int64_t epoch) const;

  /// Each loop over the sampler, or over a data loader, reads the next epoch, unless the one before
  /// was dropped early and fed no step. Unlike epoch() it makes one share at a time, so it starts
  /// at once and follows `balance` within the epoch.
  Iterator begin() const;
  static std::default_sentinel_t end() { return {}; }

  /// Leaves out the job's first `steps` batches.
  void seek(std::int64_t steps);
  /// Chooses the epoch of the next loop over the sampler, from which later ones count on.
  void set_epoch(std::int64_t epoch);
  /// Where the loop over epochs starts after a resume. That epoch may have no batch left.
  std::int64_t first_epoch() const;

  /// The position, and the options to check it against. It is the same on all ranks.
  Value state() const;
  void restore(const Value& state);

  void on_track() override;
  detail::StateDict state_dict(detail::Scope scope) override;
  void load_state_dict(const detail::StateSource& source, detail::Scope scope) override;

  const std::shared_ptr<detail::CursorTracker>& tracker() const { return tracker_; }
  const std::shared_ptr<detail::BatchPartitioner>& partitioner() const { return partitioner_; }

 private:
  std::shared_ptr<detail::BatchPartitioner> partitioner_;
  std::shared_ptr<detail::CursorTracker> tracker_;
};

class DistributedSampler::Iterator {
 public:
  using value_type = Indices;
  using difference_type = std::ptrdiff_t;

  const Indices& operator*() const { return *share_; }
  Iterator& operator++();
  void operator++(int) { ++*this; }
  bool operator==(std::default_sentinel_t /*end*/) const { return !share_; }

 private:
  friend DistributedSampler;

  std::shared_ptr<detail::EpochIterator> cursor_;
  std::shared_ptr<detail::ShareReader> shares_;
  std::optional<Indices> share_;
};

/// A vector of shares that tells its sampler which of them the loop takes, by iterator or by index.
/// A copy into a plain vector tells nothing, so a prefetcher can read that.
class DistributedSampler::Epoch : public std::vector<Indices> {
 public:
  class Iterator {
   public:
    using iterator_category = std::random_access_iterator_tag;
    using value_type = Indices;
    using difference_type = std::ptrdiff_t;

    Iterator() = default;
    Iterator(const Epoch* epoch, std::shared_ptr<detail::EpochIterator> cursor,
             difference_type index)
        : epoch_(epoch), cursor_(std::move(cursor)), index_(index) {}

    Indices& operator*() const {
      epoch_->hand_out(cursor_.get(), index_);
      return (*this)[0];
    }
    Indices* operator->() const { return &**this; }
    /// Looks at a share without handing it to the loop.
    Indices& operator[](difference_type ahead) const {
      return const_cast<Indices&>(epoch_->at(index_ + ahead));
    }

    Iterator& operator++() {
      if (++index_ == std::ssize(*epoch_)) epoch_->hand_out(cursor_.get(), index_);
      return *this;
    }
    Iterator operator++(int) { return ++*this - 1; }
    Iterator& operator--() { return *this -= 1; }
    Iterator operator--(int) { return --*this + 1; }
    Iterator& operator+=(difference_type count) { return *this = *this + count; }
    Iterator& operator-=(difference_type count) { return *this += -count; }
    Iterator operator+(difference_type count) const { return {epoch_, cursor_, index_ + count}; }
    Iterator operator-(difference_type count) const { return *this + -count; }
    friend Iterator operator+(difference_type count, const Iterator& from) { return from + count; }
    difference_type operator-(const Iterator& other) const { return index_ - other.index_; }
    bool operator==(const Iterator& other) const { return index_ == other.index_; }
    std::strong_ordering operator<=>(const Iterator& other) const {
      return index_ <=> other.index_;
    }

   private:
    const Epoch* epoch_ = nullptr;
    std::shared_ptr<detail::EpochIterator> cursor_;
    difference_type index_ = 0;
  };

  Iterator begin() const;
  Iterator end() const { return {this, nullptr, std::ssize(*this)}; }
  const Indices& operator[](std::size_t index) const;

 private:
  friend DistributedSampler;

  std::shared_ptr<detail::EpochIterator> new_cursor() const;
  void hand_out(detail::EpochIterator* cursor, std::ptrdiff_t index) const;

  std::shared_ptr<detail::CursorTracker> tracker_;
  std::int64_t epoch_ = 0;
  std::int64_t first_ = 0;                             ///< The batch of the first share.
  mutable std::weak_ptr<detail::EpochIterator> loop_;  ///< While a loop runs, an index is a peek.
  mutable std::shared_ptr<detail::EpochIterator> by_index_;
};

}  // namespace allstep
