#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/group/shared_settings.h"

namespace allstep::detail {

class SamplerProgress;

/// A group's samplers. It tells them of steps, and declares those that were just used as settings
/// that the ranks share. Nothing here is collective.
class SamplersInUse {
 public:
  explicit SamplersInUse(SharedSettings& settings) : settings_(settings) {}

  void add(std::shared_ptr<SamplerProgress> progress);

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

  SharedSettings& settings_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::vector<std::string> expired_topics_;
  std::int64_t added_ = 0;
};

}  // namespace allstep::detail
