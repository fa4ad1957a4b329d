#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "runtime/comm/timeline.h"

namespace allstep::detail {

class DeviceTimer;

/// Where a rank's time goes: the spans of a trace, and its waits for other ranks.
class Profiler {
 public:
  /// Runs `wait`, and counts its time as waited.
  void time_wait(const std::function<void()>& wait);
  double seconds_waited() const { return seconds_waited_; }

  Timeline timeline;
  /// While set, it adds up how long the waits leave the device idle.
  std::shared_ptr<DeviceTimer> wait_timer;
  /// While set, it is called with true before each wait, and with false after it.
  std::function<void(bool waiting)> on_wait;

 private:
  std::atomic<double> seconds_waited_ = 0;
};

}  // namespace allstep::detail
