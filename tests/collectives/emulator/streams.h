#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

// CUDA's headers leave these two types opaque, so the emulator can be what defines them.

/// A queue that a thread of its own works off.
struct CUstream_st {  // NOLINT(readability-identifier-naming)
  CUstream_st(int device, unsigned flags, int priority)
      : device(device), flags(flags), priority(priority), thread_([this] { run(); }) {}

  ~CUstream_st() { push(nullptr); }

  void push(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    pushed_.notify_one();
  }

  /// Blocks while `most` tasks or more wait for their turn.
  void await_room(std::size_t most) {
    std::unique_lock lock(mutex_);
    taken_.wait(lock, [&] { return tasks_.size() < most; });
  }

  /// Ready once all that is queued now has run.
  std::shared_future<void> mark() {
    const auto reached = std::make_shared<std::promise<void>>();
    const std::shared_future<void> future = reached->get_future();
    push([reached] { reached->set_value(); });
    return future;
  }

  const int device;
  const unsigned flags;
  const int priority;

 private:
  void run() {
    while (const auto task = take()) task();
  }

  std::function<void()> take() {
    std::unique_lock lock(mutex_);
    pushed_.wait(lock, [&] { return !tasks_.empty(); });
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    taken_.notify_all();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::condition_variable taken_;
  std::deque<std::function<void()>> tasks_;
  std::jthread thread_;
};

/// The place in a stream where it was last recorded. Before that it holds nothing back.
struct CUevent_st {  // NOLINT(readability-identifier-naming)
  int device = 0;
  std::shared_future<void> mark;
  const CUstream_st* stream = nullptr;
};
