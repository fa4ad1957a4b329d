#pragma once

#include <poll.h>

#include <vector>

#include "launcher/process/clock.h"

namespace allstep::launcher {

/// One turn of an event loop: everybody says what to wait for, then looks at what has happened.
class Poller {
 public:
  /// Ignores a negative descriptor.
  void watch(int descriptor, short events = POLLIN);
  void watch(const pollfd& interest) { watch(interest.fd, interest.events); }
  void wake_at(Time time);
  /// Returns after Clock::kTick at the latest.
  void wait();
  bool ready(int descriptor) const;

 private:
  std::vector<pollfd> watched_;
  Time deadline_ = kNever;
};

}  // namespace allstep::launcher
