#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/comm/timeline.h"

namespace allstep::detail {

class DeviceTimer;

/// Where a rank's time goes: the spans of a trace, and its waits for other ranks and for data.
class Profiler {
 public:
  /// Runs `wait`, and counts its time as waited.
  void time_wait(const std::function<void()>& wait);
  double seconds_waited() const { return seconds_waited_; }

  /// The moment at which a loop has asked for a batch.
  struct LoadStart {
    Timeline::Clock::time_point time;
    double seconds_waited = 0;
  };

  LoadStart begin_load() const { return {Timeline::Clock::now(), seconds_waited_}; }
  /// Counts the time since `start` as loading, but for the loader's waits for other ranks.
  void end_load(const LoadStart& start);
  void add_loading(double seconds) { seconds_loading_ += seconds; }
  double seconds_loading() const { return seconds_loading_; }

  /// While a timer is added, it adds up how long the waits leave the device idle.
  void add_wait_timer(std::shared_ptr<DeviceTimer> timer);
  void remove_wait_timer(const std::shared_ptr<DeviceTimer>& timer);

  Timeline timeline;
  /// While set, it is called with true before each wait, and with false after it.
  std::function<void(bool waiting)> on_wait;

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<DeviceTimer>> wait_timers_;
  std::atomic<double> seconds_waited_ = 0;
  std::atomic<double> seconds_loading_ = 0;
};

}  // namespace allstep::detail
