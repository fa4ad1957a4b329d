#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

namespace allstep::detail {

/// The spans of one rank.
class Timeline {
 public:
  using Clock = std::chrono::steady_clock;

  struct Event {
    const char* name;
    int bucket;  ///< Or -1. Buckets overlap each other, so each gets a track of its own.
    int thread;
    double begin;  ///< Microseconds since start().
    double end;
  };

  void start() {
    const std::lock_guard lock(mutex_);
    origin_ = Clock::now();
    threads_ = {std::this_thread::get_id()};
    events_.clear();
    recording_ = true;
  }

  std::vector<Event> stop() {
    const std::lock_guard lock(mutex_);
    recording_ = false;
    return std::move(events_);
  }

  /// Records a span that ends now.
  void add(const char* name, Clock::time_point begin, int bucket = -1) {
    if (!recording_) return;
    const auto end = Clock::now();
    const std::lock_guard lock(mutex_);
    if (events_.size() >= kMostEvents || begin < origin_) return;
    auto thread = std::find(threads_.begin(), threads_.end(), std::this_thread::get_id());
    if (thread == threads_.end()) thread = threads_.insert(thread, std::this_thread::get_id());
    using Microseconds = std::chrono::duration<double, std::micro>;
    events_.push_back({name, bucket, static_cast<int>(thread - threads_.begin()),
                       Microseconds(begin - origin_).count(), Microseconds(end - origin_).count()});
  }

 private:
  static constexpr std::size_t kMostEvents = 1'000'000;

  std::atomic<bool> recording_ = false;
  std::mutex mutex_;
  Clock::time_point origin_;
  std::vector<std::thread::id> threads_;
  std::vector<Event> events_;
};

}  // namespace allstep::detail
