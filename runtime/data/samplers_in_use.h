#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "collectives/members.h"
#include "runtime/objects/shared_settings.h"

namespace allstep::detail {

class Balancer;
class SamplerProgress;
struct Comm;

/// A group's samplers. It tells them of steps, and declares those that were just used as settings
/// that the ranks share. Only balance() is collective.
class SamplersInUse {
 public:
  static SamplersInUse& of(Comm& group);
  explicit SamplersInUse(Comm& group);

  void add(std::shared_ptr<SamplerProgress> progress, c10::Device device);
  /// Call it when ranks have left or joined. Shares that are asked for later are for these.
  void follow(const Members& members);
  /// Takes all back to their beginning, and forgets what was declared of them.
  void start_over();
  /// How many of a batch of `samples` each of `ranks` takes. Throws if that changes between
  /// batches.
  std::vector<std::int64_t> fixed_counts(std::int64_t samples, int ranks);

  /// A step opens, with this weight on this rank. If it returns true on any rank, all balance().
  bool wants_balance(double own_weight);
  void balance(Comm& group, const Call& call);
  /// Keeps a wait for peers out of this rank's measured speed.
  void begin_wait();
  void end_wait();

  /// Call these before taking the settings' digest: the first as a step opens, the second before
  /// results are joined or saved.
  void declare_for_step();
  void declare_for_evaluation();

  /// `micro_batches` are this rank's, and `weights` the totals of the step's terms.
  void end_step(int replica, int micro_batches, const std::vector<double>& weights);

 private:
  struct Entry {
    std::shared_ptr<SamplerProgress> progress;  ///< Outlives its sampler until it was compared.
    std::string topic;
  };

  void declare(bool for_step);
  int count_running() const;
  std::vector<std::shared_ptr<SamplerProgress>> all();

  SharedSettings& settings_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::vector<std::string> expired_topics_;
  std::int64_t added_ = 0;
  std::shared_ptr<Balancer> balancer_;  ///< While some sampler balances.
  std::atomic<bool> balancing_ = false;
};

}  // namespace allstep::detail
