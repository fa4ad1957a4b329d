#pragma once

#include <allstep/value.h>

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "collectives/members.h"
#include "runtime/data/pass.h"
#include "runtime/data/shares.h"

namespace allstep::detail {

class EpochOrder;

/// Cuts this rank's share out of a global batch, for the ranks and shares that hold when it is
/// asked. Any thread may call it.
///
/// A batch's position is epoch * steps + batch. Loaders read ahead, each rank's by another amount,
/// so new shares hold from a position that no rank has been dealt yet.
class Dealer {
 public:
  /// `by_id` says that the options' shares are for ids, not for the ranks of `members`.
  Dealer(Batching batching, const Members& members, bool by_id);

  /// Passes over one epoch have the same one.
  std::shared_ptr<EpochOrder> order(std::int64_t epoch);
  std::vector<std::int64_t> share(EpochOrder& order, std::int64_t batch);

  /// Those that were agreed last.
  Shares shares() const;
  /// Ranks have left or joined. Whatever was measured is forgotten.
  void follow(const Members& members);
  /// No batch that was dealt will be used.
  void start_over();

  bool balances() const { return batching_.options.balance; }
  /// The same for a sampler on all ranks, and seldom for two samplers.
  std::uint64_t key() const;
  /// What the ranks must agree on.
  Dict settings() const;
  Value measured_shares() const;
  /// Does nothing unless it balances, and they were measured on these ranks.
  void restore_shares(const Value& measured);

  /// The positions that a rank has been dealt: the lowest since the last review, and the highest.
  struct Dealt {
    std::int64_t lowest = INT64_MAX;
    std::int64_t highest = -1;
  };

  /// While it lives nothing is dealt, so that the ranks can agree on a change.
  class Review {
   public:
    explicit Review(Dealer& dealer) : dealer_(&dealer), lock_(dealer.mutex_) {}

    Dealt dealt() const { return dealer_->dealt_; }
    void conclude(std::span<const double> speeds, Dealt to_any_rank);

   private:
    Dealer* dealer_;
    std::unique_lock<std::mutex> lock_;
  };

 private:
  struct Period {
    std::int64_t from = 0;  ///< The first one also holds before that position.
    std::shared_ptr<const Shares> shares;
  };

  void begin_with(Shares shares);

  const Batching batching_;
  const std::uint64_t costs_hash_;
  std::map<int, double> given_;  ///< The options' shares, by id.

  mutable std::mutex mutex_;
  Members members_;
  Shares initial_;
  std::deque<Period> periods_;
  std::uint64_t periods_hash_ = 0;
  Dealt dealt_;

  std::mutex order_mutex_;
  std::shared_ptr<EpochOrder> latest_order_;
};

}  // namespace allstep::detail
