#pragma once

#include <allstep/value.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "collectives/members.h"
#include "runtime/data/batching.h"
#include "runtime/data/micro_batcher.h"
#include "runtime/data/shares.h"

namespace allstep::detail {

class EpochOrder;

/// Cuts this rank's share out of a global batch, for the ranks and shares that hold when it is
/// asked. Any thread may call it.
///
/// A batch's position is epoch * steps + batch. Loaders read ahead, each rank's by another amount,
/// so new shares hold from a position that no rank has partitioned yet.
class BatchPartitioner {
 public:
  /// `by_id` says that the options' shares are by global rank, not by rank among `members`.
  BatchPartitioner(Batching batching, const Members& members, bool by_id);

  const Batching& batching() const { return batching_; }
  MicroBatcher& micro_batcher() { return micro_batcher_; }

  /// The options' seed, or 0, until reseed() gives another.
  std::uint64_t seed() const { return seed_; }
  void reseed(std::uint64_t seed);

  /// Iterators over one epoch share its order.
  std::shared_ptr<EpochOrder> order(std::int64_t epoch);
  std::vector<std::int64_t> share(EpochOrder& order, std::int64_t batch);

  /// The shares that the ranks agreed on last.
  Shares shares() const;
  /// Ranks have left or joined. Whatever was measured is forgotten.
  void follow(const Members& members);
  /// Forgets which batches were partitioned, since none of them will be used.
  void start_over();

  bool balances() const { return batching_.options.balance; }
  /// Identifies a sampler across the ranks. Two samplers seldom have the same key.
  std::uint64_t key() const;
  /// What the ranks must agree on.
  Dict settings() const;
  Value measured_shares() const;
  /// Does nothing unless `balance` is on, and the shares were measured on these ranks.
  void restore_shares(const Value& measured);

  /// The positions that a rank has partitioned: the lowest since the last review, and the highest.
  struct Positions {
    std::int64_t lowest = INT64_MAX;
    std::int64_t highest = -1;
  };

  /// While a review lives no batch is partitioned, so that the ranks can agree on a change.
  class Review {
   public:
    explicit Review(BatchPartitioner& partitioner)
        : partitioner_(&partitioner), lock_(partitioner.mutex_) {}

    Positions partitioned() const { return partitioner_->partitioned_; }
    void conclude(std::span<const double> speeds, Positions to_any_rank);

   private:
    BatchPartitioner* partitioner_;
    std::unique_lock<std::mutex> lock_;
  };

 private:
  struct Period {
    std::int64_t from = 0;  ///< The first period also holds before its position.
    std::shared_ptr<const Shares> shares;
  };

  void begin_with(Shares shares);
  /// What is dealt out of a batch of `samples`: its fixed micro-batches, or else single samples.
  std::vector<SampleRange> units_of(std::int64_t samples) const;

  const Batching batching_;
  MicroBatcher micro_batcher_{batching_.options.micro_batch_size, batching_.options.min_batch};
  const std::uint64_t costs_hash_;
  std::map<int, double> given_;  ///< The options' shares, by id.

  mutable std::mutex mutex_;
  Members members_;
  Shares initial_;
  std::deque<Period> periods_;
  std::uint64_t periods_hash_ = 0;
  Positions partitioned_;

  std::mutex order_mutex_;
  std::atomic<std::uint64_t> seed_ = batching_.options.seed.value_or(0);
  std::shared_ptr<EpochOrder> latest_order_;
};

}  // namespace allstep::detail
