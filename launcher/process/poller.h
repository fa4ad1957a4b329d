#pragma once

#include <poll.h>

#include <chrono>
#include <vector>

namespace allstep::launcher {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = std::chrono::milliseconds;

inline constexpr Time kNever = Time::max();

/// For messages.
inline double in_seconds(Duration duration) { return static_cast<double>(duration.count()) / 1e3; }

/// One turn of an event loop: everybody says what to wait for, then looks at what has happened.
class Poller {
 public:
  /// Ignores a negative descriptor.
  void watch(int descriptor, short events = POLLIN);
  void wake_at(Time time);
  void wait();
  bool ready(int descriptor) const;

 private:
  std::vector<pollfd> watched_;
  Time deadline_ = kNever;
};

}  // namespace allstep::launcher
