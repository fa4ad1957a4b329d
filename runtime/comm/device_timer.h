#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdint>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

namespace allstep::detail {

/// Adds up spans by a device's clock, with an event at each end. The host's clock shows only how
/// long it took to queue the work. Any thread may use it.
///
/// Around a wait, of a stream or of the host, a span is how long that left the stream idle.
class DeviceTimer {
 public:
  struct Totals {
    double seconds = 0;
    std::int64_t items = 0;
  };

  explicit DeviceTimer(c10::Device device) : device_(device) {}

  /// Starts a span at this point of the current stream.
  c10::Event begin() { return mark(); }

  /// `items` is whatever the caller counts along with the time. It never waits.
  void end(c10::Event begun, std::int64_t items = 0) {
    c10::Event ended = mark();
    const std::lock_guard lock(mutex_);
    pending_.push_back({std::move(begun), std::move(ended), items});
    while (!pending_.empty() && pending_.front().ended.query()) count_oldest();
  }

  /// Of the spans that the device had passed at the last end(). It never waits.
  Totals finished() const {
    const std::lock_guard lock(mutex_);
    return totals_;
  }

  /// Of all spans. It waits for the device.
  Totals wait() {
    const std::lock_guard lock(mutex_);
    while (!pending_.empty()) {
      if (!pending_.front().ended.query()) pending_.front().ended.synchronize();
      count_oldest();
    }
    return totals_;
  }

 private:
  struct PendingSpan {
    c10::Event begun;
    c10::Event ended;
    std::int64_t items;
  };

  c10::Event mark() {
    const std::lock_guard lock(mutex_);
    // PyTorch's default is an event without a time.
    if (spare_.empty()) spare_.emplace_back(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
    c10::Event event = std::move(spare_.back());
    spare_.pop_back();
    event.record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
    return event;
  }

  void count_oldest() {
    PendingSpan& span = pending_.front();
    totals_.seconds += span.begun.elapsedTime(span.ended) / 1e3;
    totals_.items += span.items;
    spare_.push_back(std::move(span.begun));
    spare_.push_back(std::move(span.ended));
    pending_.pop_front();
  }

  c10::Device device_;
  mutable std::mutex mutex_;
  std::deque<PendingSpan> pending_;
  std::vector<c10::Event> spare_;
  Totals totals_;
};

}  // namespace allstep::detail
