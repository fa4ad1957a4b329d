#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/seconds.h"

namespace allstep::detail {

struct Connection;

/// What a group has become. It is the same on all its ranks, except for `lost`.
struct Regrouped {
  /// Ranks from this one on are joiners that have not called caught_up(). It is at least 1.
  int first_joiner = 0;
  /// There are fewer ranks than --min-ranks, and no more are on their way. The group works, so that
  /// it can save; then the program must end, best with kTooFewRanksCode.
  bool too_few = false;
  /// The ids that were in this process's last connection, and are gone.
  std::vector<int> lost;
};

/// A process's place in a job with --min-ranks. The launcher decides who is in that job.
class Membership {
 public:
  virtual ~Membership() = default;

  /// Some may have been lost before the first generation, which is number 1.
  virtual int ranks_started() const = 0;
  virtual bool is_joining() const = 0;
  /// Says that this joiner now holds the job's state, and could pass it on.
  virtual void caught_up() = 0;
  /// Whether a joiner waits in regroup(). It never blocks, and ranks learn it at different times,
  /// so they must agree on it. Call it once a step: it also frees the connections that are over.
  virtual bool joiner_waits() = 0;
  /// Replaces `connection`; see Comm::regroup().
  virtual Regrouped regroup(Connection& connection, const std::exception_ptr& failure,
                            const std::function<void()>& check_interrupt) = 0;
  /// Has the launcher wait `extra` longer for this process, if the others regroup meanwhile.
  virtual void extend_timeout(Seconds extra) = 0;

  /// Leaves bytes with the launcher for joiners, who can read them before they are in the group.
  virtual void publish(const std::string& name, const std::string& bytes) = 0;
  /// Nothing if no member has published that name yet.
  virtual std::optional<std::string> published(const std::string& name) = 0;
  /// Throws an Error that says how this joiner differs from the job. The launcher will neither
  /// admit nor replace it.
  [[noreturn]] virtual void turn_away(const std::string& difference) = 0;
};

}  // namespace allstep::detail
