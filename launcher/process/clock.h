#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace allstep::launcher {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::milliseconds;

inline constexpr Time kNever = Time::max();

/// For messages.
inline double in_seconds(Duration duration) { return static_cast<double>(duration.count()) / 1e3; }

/// The time by which all of the launcher's deadlines go. It stands still while the job is
/// suspended, so that nobody is late on waking. For the main thread only.
///
/// A cgroup's freezer or a paused VM sends no signal. So the clock is read every kTick, and a much
/// longer gap is taken for time in which this process did not run.
class Clock {
 public:
  static constexpr Duration kTick{100};

  static Time now() {
    const Time reading = std::chrono::steady_clock::now();
    const Time::duration gap = reading - std::exchange(last_reading_, reading);
    if (!paused_) now_ += std::min<Time::duration>(gap, 2 * kTick);
    return now_;
  }

  /// For when the workers are suspended but this process is not.
  static void set_paused(bool paused) {
    now();
    paused_ = paused;
  }

 private:
  static inline Time last_reading_;
  static inline Time now_;
  static inline bool paused_ = false;
};

}  // namespace allstep::launcher
