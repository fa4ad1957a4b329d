#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "collectives/monitor/monitor.h"
#include "collectives/nccl/failure_flag.h"
#include "collectives/nccl/session.h"

namespace allstep::detail::nccl {

/// Follows a communicator's collectives on the GPU until they end, and aborts NCCL if one cannot.
///
/// Any call to CUDA or NCCL may block, as when a stuck kernel has let the launch queue fill up. So
/// none is made under `mutex_`, and there are two threads: the poller asks CUDA what has ended, and
/// the watchdog proper, which never enters CUDA, judges peers and deadlines.
class Watchdog {
 public:
  Watchdog(const Communicator& owner, const Gpu& gpu, Monitor& monitor, FailureFlag& failure_flag,
           Session& session);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  void await_start();

  /// Runs `action` for a thread of the program, unless something has failed. Throws any failure.
  void serve_caller(const std::function<void()>& action);
  /// Within serve_caller(): polls until `is_over`, or until something has failed.
  void await(const std::function<bool()>& is_over);
  /// Within serve_caller(): has `enqueue` put the collective on `stream`, and watches it from
  /// before that call, which may block.
  WorkPtr launch(Collective collective, cudaStream_t stream,
                 const std::function<void(const Collective&)>& enqueue);

  /// The number of the last collective that has ended.
  std::uint64_t ended() const { return ended_; }
  bool has_aborted() const { return aborted_; }

  /// Must precede destruction. Ends NCCL and the threads, and then calls `release` under a
  /// deadline.
  void close(const std::function<void()>& release);

 private:
  struct NcclWork;

  OwnedEvent admit(const std::shared_ptr<NcclWork>& work);
  void order(NcclWork& work, Stream stream);
  void attempt(const std::function<void()>& action);
  void retire();
  void explain(const VendorError& error);

  // These need the lock.
  bool is_ending() const { return failure_ || closing_; }
  void fail(const std::exception_ptr& failure);
  void end_pending(const std::exception_ptr& failure);
  void report_failure();
  void print_failure_if_unnoticed();
  void hasten_until(std::uint64_t sequence);
  void check_that_all_can_end();
  void judge();

  void poll();
  void watch();
  void abort();
  void supervise(const std::function<void()>& ending);

  const Communicator& owner_;
  const Gpu& gpu_;
  Monitor& monitor_;
  FailureFlag& failure_flag_;
  Session& session_;
  Completions completions_;
  std::atomic<int> callers_ = 0;  ///< Threads that will throw a failure, and so need no warning.
  std::atomic<bool> aborted_ = false;

  std::mutex mutex_;  ///< Guards the rest. What is atomic may be read without it.
  std::condition_variable changed_;
  std::deque<std::shared_ptr<NcclWork>> pending_;  ///< After a failure they stay.
  std::vector<OwnedEvent> spare_events_;
  std::optional<Monitor::Wait> wait_;  ///< For the first of those pending.
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
  std::atomic<std::uint64_t> ended_ = 0;
  std::uint64_t hastened_until_ = 0;  ///< The last collective that is being polled or continued.
  bool poll_is_due_ = false;
  bool noticed_ = false;
  bool closing_ = false;
  std::thread poller_;
  std::thread watchdog_;
};

}  // namespace allstep::detail::nccl
