#pragma once

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "common/seconds.h"

namespace allstep::detail {

/// Times a wait.
class Stopwatch {
 public:
  Seconds waited() const { return std::chrono::steady_clock::now() - start_; }

  /// Pauses between two polls. Yields at first, then sleeps a tenth of the wait so far, which
  /// bounds both delay and load.
  void pause(Seconds longest) const {
    const Seconds so_far = waited();
    if (so_far < kBusy) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(so_far / 10, longest));
    }
  }

 private:
  static constexpr Seconds kBusy{1e-3};

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Counts the time in which this process has run.
///
/// Ctrl-Z, a scheduler or a paused container may stop a process with its peers, and nobody should
/// be late on waking. Such a stop shows only as a gap between two readings, so read the clock
/// several times a second.
class AwakeClock {
 public:
  /// Takes the time since the clock's start, and returns the part of it that counts.
  Seconds read(Seconds elapsed) {
    const Seconds gap = elapsed - std::exchange(last_reading_, elapsed);
    // Long gaps in a row are no stops, but a caller that reads seldom.
    const Seconds longest = std::max(kUsualGap, std::exchange(last_gap_, gap));
    if (!paused_) awake_ += std::min(gap, longest);
    return awake_;
  }

  /// The time that the readings so far have left out.
  Seconds stopped() const { return last_reading_ - awake_; }
  /// While it is paused, the clock leaves out all time.
  void set_paused(bool paused) { paused_ = paused; }

 private:
  static constexpr Seconds kUsualGap{0.25};

  Seconds last_reading_{0};
  Seconds last_gap_{0};
  Seconds awake_{0};
  bool paused_ = false;
};

/// The rule of every wait for another process: it draws one warning when it is slow, and ends at
/// its timeout. The time is an AwakeClock's, so look at the deadline several times a second.
class Deadline : public Stopwatch {
 public:
  explicit Deadline(Seconds timeout) : timeout_(timeout) {}

  /// For a wait that has no warning.
  bool has_passed() { return clock_.read(waited()) > timeout_; }

  /// Calls `warn(waited)` the first time that the wait is slow, and `expire(waited)`, which must
  /// not return, once it is over. Only the last `counted` of the wait are held against the peer.
  template <typename Warn, typename Expire>
  void check(const Warn& warn, const Expire& expire, Seconds counted = Seconds::max()) {
    const Seconds so_far = clock_.read(waited());
    counted = std::min(counted - clock_.stopped(), so_far);
    if (counted > timeout_) expire(so_far);
    if (counted > std::min(kSlow, timeout_ / 2) && !std::exchange(warned_, true)) warn(so_far);
  }

  /// Polls until `is_over()`, which may itself block for a moment.
  template <typename Condition, typename Warn, typename Expire>
  void await(const Condition& is_over, const Warn& warn, const Expire& expire,
             Seconds longest_pause = Seconds(1e-3)) {
    for (; !is_over(); pause(longest_pause)) check(warn, expire);
  }

 private:
  static constexpr Seconds kSlow{30};

  Seconds timeout_;
  AwakeClock clock_;
  bool warned_ = false;
};

}  // namespace allstep::detail
