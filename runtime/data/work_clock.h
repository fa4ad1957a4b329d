#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

namespace allstep::detail {

/// Times what a rank does in each step apart from waiting for its peers. On a device it goes by the
/// device's clock, and never waits for it. Any thread may call it.
class WorkClock {
 public:
  struct Lap {
    double seconds = 0;
    double weight = 0;
  };

  explicit WorkClock(c10::Device device) : device_(device) {}

  void pause();
  void resume();
  /// Also ends a pause, as after a wait that threw. The first call only starts the clock.
  void end_lap(double weight);

  /// The laps that are known to have ended since the last call.
  std::vector<Lap> take_laps();

 private:
  using Clock = std::chrono::steady_clock;

  struct Mark {
    Clock::time_point time;
    std::optional<c10::Event> event;
    bool working = false;  ///< From here to the next mark.
    std::optional<double> lap_weight;
  };

  void mark(bool working, std::optional<double> lap_weight = {});

  c10::Device device_;
  std::mutex mutex_;
  std::deque<Mark> marks_;  ///< All time before the first has been counted.
  double seconds_ = 0;
  std::vector<Lap> laps_;
};

}  // namespace allstep::detail
