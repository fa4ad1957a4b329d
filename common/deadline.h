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

  /// For what can only be polled. Yields at first, then sleeps a tenth of the wait so far, which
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

/// The rule of every wait for another process: it draws one warning when it is slow, and ends at
/// its timeout.
///
/// Time in which the waiter was stopped does not count, since its peers may have been too: by
/// Ctrl-Z, a scheduler or a paused container. It shows as a gap between two looks at the deadline,
/// so look several times a second.
class Deadline : public Stopwatch {
 public:
  explicit Deadline(Seconds timeout) : timeout_(timeout) {}

  /// For a wait that has no warning.
  bool has_passed() { return waited_awake() > timeout_; }

  /// Calls `warn(waited)` the first time that the wait is slow, and `expire(waited)`, which must
  /// not return, once it is over. Only the last `counted` of the wait are held against the peer.
  template <typename Warn, typename Expire>
  void check(const Warn& warn, const Expire& expire, Seconds counted = Seconds::max()) {
    const Seconds so_far = waited_awake();
    counted = std::min(counted - stopped_, so_far);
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
  static constexpr Seconds kUsualGap{0.25};

  /// Long gaps in a row are no stops, but a waiter that looks seldom.
  Seconds waited_awake() {
    const Seconds now = waited();
    const Seconds gap = now - std::exchange(last_look_, now);
    stopped_ += std::max(gap - std::max(kUsualGap, std::exchange(last_gap_, gap)), Seconds(0));
    return now - stopped_;
  }

  Seconds timeout_;
  Seconds last_look_{0};
  Seconds last_gap_{0};
  Seconds stopped_{0};
  bool warned_ = false;
};

}  // namespace allstep::detail
