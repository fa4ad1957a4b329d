#pragma once

#include <vector>

#include "launcher/process/poller.h"
#include "launcher/protocol/message.h"

namespace allstep::launcher {

/// One generation of the workers for which a launcher answers. It reaps every child of this
/// process, which must be a subreaper, and on destruction kills what is left.
class WorkerSet {
 public:
  WorkerSet() = default;
  WorkerSet(const WorkerSet&) = delete;
  WorkerSet& operator=(const WorkerSet&) = delete;
  virtual ~WorkerSet() = default;

  virtual void spawn_all() = 0;

  virtual void watch(Poller& poller) const = 0;
  /// Returns the news for the coordinator: what the workers have asked since the last call, and
  /// then which of them have ended.
  virtual std::vector<Message> advance(const Poller& poller) = 0;
  /// Whether every worker has been reported, and no descendant is left.
  virtual bool done() const = 0;

  /// Begins the grace period, unless it has begun. A later call can only hasten the signal.
  virtual void stop(const Stop& order) = 0;
  /// Sends a signal of the user's now, even if one has been sent, and begins the grace period.
  virtual void forward(int signal) = 0;

  /// Suspends the workers, for Ctrl-Z. stop() and forward() also resume them.
  virtual void suspend() = 0;
  virtual void resume() = 0;
  /// Whether the job has been suspended, by suspend() or from outside.
  virtual bool is_suspended() const = 0;

  virtual void follow_window() {}

  /// Asks the workers for their stacks, which come as news.
  virtual void ask_for_stacks(const StacksWanted& wanted) = 0;

  /// Whether the job has --min-ranks, without which the next three methods are not called.
  virtual bool are_members() const { return false; }
  virtual void publish(const detail::MemberView& /*view*/) {}
  /// Kills a worker. If it `is_late`, it first shows its stack.
  virtual void give_up(int /*rank*/, bool /*is_late*/) {}
  virtual void replace(const Replace& /*order*/) {}
};

}  // namespace allstep::launcher
