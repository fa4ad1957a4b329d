#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "collectives/members.h"
#include "runtime/data/cursor_tracker.h"
#include "runtime/objects/shared_settings.h"

namespace allstep::detail {

class Balancer;
class BatchPartitioner;
struct Comm;

/// A group's samplers and loaders. It tells them of steps, and declares those that were just used
/// as settings that the ranks share. Only balance() and share_default_seeds() are collective.
class SamplersInUse {
 public:
  static SamplersInUse& of(Comm& group);
  explicit SamplersInUse(Comm& group);
  ~SamplersInUse() { activity_->profiler = nullptr; }

  /// Registers a new sampler. One that reads an order of the user's has no `partitioner`.
  std::shared_ptr<CursorTracker> add(CursorTracker::Options options,
                                     std::shared_ptr<BatchPartitioner> partitioner,
                                     c10::Device device);
  /// Says that the group has a replica, whose steps the samplers can follow.
  void expect_steps() { activity_->has_replica = true; }
  /// Ranks have left or joined. Shares that are asked for later are for `members`.
  void follow(const Members& members);
  /// A failure has thrown the program out of its loops. Call it before reading any state.
  void interrupt();
  /// Takes all samplers back to their beginning, and forgets what was declared of them.
  void start_over();
  /// Gives the samplers that have no seed of the user's those of rank `source`. A rank that joins
  /// has made its samplers alone.
  void share_default_seeds(const Group& group, int source, const Call& call);
  /// How many of a batch of `samples` each of `ranks` takes. Throws if that changes between
  /// batches.
  std::vector<std::int64_t> fixed_counts(std::int64_t samples, int ranks);
  /// Throws as fixed_counts() would for any batch: if there are samplers, but none of fixed shares.
  void require_fixed_shares();

  /// A step opens, with this weight on this rank. If it returns true on any rank, all balance().
  bool wants_balance(double own_weight);
  void balance(Comm& group, const Call& call);
  /// Keeps a wait for peers out of this rank's measured speed.
  void begin_wait();
  void end_wait();

  /// Declares the samplers that feed a step. Call it before taking the settings' digest.
  void declare_for_step();
  /// Declares the samplers that were read last, before results are joined or saved.
  void declare_for_evaluation();

  /// `micro_batches` are this rank's. Throws if a loop reads ahead of a tracked sampler.
  void end_step(int micro_batches);

  const std::shared_ptr<LoopActivity>& activity() const { return activity_; }
  /// Those of the samplers that still exist, oldest first.
  std::vector<std::shared_ptr<BatchPartitioner>> partitioners();

 private:
  struct Entry {
    /// An entry outlives its sampler until the ranks have compared it.
    bool is_orphan() const { return tracker.use_count() == 1; }

    std::shared_ptr<CursorTracker> tracker;
    std::shared_ptr<BatchPartitioner> partitioner;
    std::string topic;
  };

  void declare(bool for_step);
  CursorTracker::Step usage(int micro_batches) const;

  SharedSettings& settings_;
  const std::shared_ptr<LoopActivity> activity_ = std::make_shared<LoopActivity>();
  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::vector<std::string> expired_topics_;
  std::int64_t added_ = 0;
  std::shared_ptr<Balancer> balancer_;  ///< While some sampler balances.
  std::atomic<bool> balancing_ = false;
};

}  // namespace allstep::detail
