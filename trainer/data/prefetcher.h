#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace allstep::trainer {

/// Makes items `first` to `end - 1` ahead of time on some threads, and hands them out in order.
///
/// With no threads, next() makes the item itself: without a spare core a hand-off only costs time.
template <typename Item>
class Prefetcher {
 public:
  Prefetcher(std::int64_t first, std::int64_t end, int threads,
             std::function<Item(std::int64_t)> make)
      : make_(std::move(make)), end_(end), depth_(threads + 1), claimed_(first), taken_(first) {
    threads_.reserve(threads);
    for (int i = 0; i < threads; ++i) {
      threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }

  ~Prefetcher() {
    for (std::jthread& thread : threads_) thread.request_stop();
  }

  /// Throws what making the item threw.
  Item next() {
    if (threads_.empty()) return make_(taken_++);
    std::unique_lock lock(mutex_);
    made_.wait(lock, [&] { return ready_.contains(taken_); });
    auto node = ready_.extract(taken_++);
    lock.unlock();
    room_.notify_one();
    return node.mapped().get();
  }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    const auto may_claim = [&] { return claimed_ < std::min(end_, taken_ + depth_); };
    while (room_.wait(lock, stop, may_claim) && !stop.stop_requested()) {
      const std::int64_t index = claimed_++;
      lock.unlock();
      std::future<Item> item = make(index);
      lock.lock();
      ready_.emplace(index, std::move(item));
      made_.notify_one();
    }
  }

  std::future<Item> make(std::int64_t index) {
    std::packaged_task<Item(std::int64_t)> task(std::cref(make_));
    task(index);
    return task.get_future();
  }

  std::function<Item(std::int64_t)> make_;
  std::int64_t end_;
  std::int64_t depth_;
  std::mutex mutex_;
  std::condition_variable_any room_;
  std::condition_variable made_;
  std::int64_t claimed_;
  std::int64_t taken_;
  std::map<std::int64_t, std::future<Item>> ready_;
  std::vector<std::jthread> threads_;  // Last, so that they end before the rest goes.
};

}  // namespace allstep::trainer
