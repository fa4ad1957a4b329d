#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/seconds.h"

namespace allstep::detail {

/// Times a wait for something that can only be polled.
class Pacer {
 public:
  Seconds waited() const { return std::chrono::steady_clock::now() - start_; }

  /// Yields at first. Then sleeps a tenth of the wait so far, which bounds both delay and load.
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

}  // namespace allstep::detail
