#pragma once

#include <chrono>

#include "common/deadline.h"

namespace allstep::launcher {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::milliseconds;

inline constexpr Time kNever = Time::max();

inline double in_seconds(Duration duration) { return static_cast<double>(duration.count()) / 1e3; }

/// The AwakeClock by which all of the launcher's deadlines go. For the main thread only.
class Clock {
 public:
  /// The event loop reads the clock at least this often.
  static constexpr Duration kTick{100};

  static Time now() {
    return Time(std::chrono::duration_cast<Time::duration>(awake_.read(since_start_.waited())));
  }

  /// Stops the clock while the workers are suspended but this process is not.
  static void set_paused(bool paused) {
    now();
    awake_.set_paused(paused);
  }

 private:
  static inline const detail::Stopwatch since_start_;
  static inline detail::AwakeClock awake_;
};

}  // namespace allstep::launcher
