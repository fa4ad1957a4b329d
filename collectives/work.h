#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace allstep::detail {

/// A cudaStream_t. Backends for host memory ignore streams.
using Stream = void*;

/// A collective in flight. It must not be used after its communicator is gone.
class Work {
 public:
  /// Receives the failure, or null.
  using Continuation = std::function<void(const std::exception_ptr&)>;

  Work() = default;
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  virtual ~Work() = default;

  /// Blocks until the collective has ended, and throws if it failed.
  virtual void wait() = 0;

  /// Makes what is queued on `stream` from now on see the result. Device backends do so without
  /// blocking the caller.
  virtual void order_before(Stream /*stream*/) { wait(); }

  /// Whether the collective has ended. Throws if it failed, and never waits for a peer.
  bool poll();

  /// Has `next` called once when the collective has ended or failed, whether or not anybody waits:
  /// at once if it has, and else perhaps on a thread of the backend, after wait() has returned.
  /// `next` must not wait for a collective or need Python's lock. It may start one, on a
  /// communicator that no other thread is using.
  void then(Continuation next);

  bool has_ended() const { return ended_.load(std::memory_order_acquire); }

 protected:
  /// Sees to it that the collective goes on promptly, though nobody waits for it.
  virtual void hasten() = 0;

  /// Only once it has ended.
  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  friend class Completions;

  std::mutex mutex_;
  std::atomic<bool> ended_ = false;
  std::exception_ptr failure_;
  std::vector<Continuation> continuations_;
};

using WorkPtr = std::shared_ptr<Work>;

/// Whether the calling thread is inside a continuation, and so perhaps no thread of the program.
bool is_in_continuation();

/// How a backend ends its Work. It puts off the two parts that run other people's code.
class Completions {
 public:
  /// From any thread, under any lock. `buffer` is the owner of the collective's memory.
  void end(Work& work, std::shared_ptr<void> buffer, const std::exception_ptr& failure = {});

  /// From any thread that holds none of the backend's locks.
  void run_continuations();

  /// Likewise, but only from a thread of the program. Freeing a tensor's memory may need Python's
  /// lock, whose holder may be waiting for the backend's threads to end.
  void drop_buffers();

 private:
  std::mutex mutex_;
  std::atomic<bool> has_continuations_ = false;
  std::atomic<bool> has_buffers_ = false;
  std::vector<std::function<void()>> continuations_;
  std::vector<std::shared_ptr<void>> buffers_;
};

}  // namespace allstep::detail
