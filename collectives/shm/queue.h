#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "collectives/shm/algorithms.h"
#include "common/status_channel.h"

namespace allstep::detail::shm {

/// The collectives that were started and have not ended. They run in order, in whichever thread
/// gets to them first: one that waits, or the progress thread.
///
/// With a spare core the progress thread takes large collectives at once. Without one a hand-off
/// only costs, so it takes those that nobody has waited for in a while, lest peers wait for ever.
class Queue {
 public:
  Queue(const Communicator& owner, Rounds& rounds, bool spare_core);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  /// Abandons what has not ended.
  ~Queue();

  WorkPtr push(Collective collective, SharedLocation location);
  void throw_if_failed();
  /// Waits for the collective that is running, if one is.
  void drain();

 private:
  struct ShmWork;

  void wait_for(const ShmWork& work);
  void run_in_background(const ShmWork& work);
  /// Returns false if a peer is slow to come. The collective is then still the first of those
  /// pending, so that a signal handler's wait for a later one can take it up.
  bool run_first(std::unique_lock<std::mutex>& lock, bool in_background);
  void check_interrupt(std::unique_lock<std::mutex>& lock, const ShmWork& work);
  void make_progress();

  const Members& members_;
  Rounds& rounds_;
  Algorithms algorithms_;
  bool spare_core_;
  std::function<void()> check_interrupt_;
  std::function<void()> check_closing_;

  StatusChannel launcher_;
  Completions completions_;
  std::mutex mutex_;
  std::condition_variable work_ended_;
  std::condition_variable work_to_do_;
  std::deque<std::shared_ptr<ShmWork>> pending_;
  bool running_ = false;
  std::thread::id runner_;
  /// Waiting threads that are away to check for an interrupt. The progress thread leaves them
  /// theirs.
  int checking_ = 0;
  std::exception_ptr interruption_;  ///< The next collective to run fails with it.
  std::uint64_t overlap_until_ = 0;  ///< The last work that the progress thread should run at once.
  std::exception_ptr failure_;
  std::atomic<bool> closing_ = false;
  std::thread progress_;
};

}  // namespace allstep::detail::shm
