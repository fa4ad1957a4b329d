#pragma once

#include <allstep/call.h>

#include <chrono>
#include <memory>
#include <vector>

#include "runtime/data/partitioner.h"
#include "runtime/data/work_clock.h"

namespace allstep::detail {

struct Comm;

/// Measures this rank's speed, and now and then has all ranks move their samplers' shares towards
/// their speeds. A speed is the weight of a rank's steps over the time that it did not wait.
class Balancer {
 public:
  explicit Balancer(c10::Device device) : clock_(device) {}

  WorkClock& clock() { return clock_; }

  /// Returns whether the ranks should now review their shares.
  bool note_step(double own_weight);

  /// Collective. `balancer` is null on a rank that has nothing to balance.
  static void review(Comm& group, Balancer* balancer,
                     const std::vector<BatchPartitioner*>& partitioners, const Call& call);

 private:
  double take_speed();

  WorkClock clock_;
  int steps_ = 0;
  std::chrono::steady_clock::time_point reviewed_ = std::chrono::steady_clock::now();
};

}  // namespace allstep::detail
