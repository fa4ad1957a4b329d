#pragma once

#include <exception>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "runtime/elastic/per_rank_state.h"
#include "runtime/elastic/replica_rollback.h"

namespace allstep::detail {

/// Takes the training loop of a job with --min-ranks through the death and the arrival of ranks.
///
/// Each commit leaves a rollback point, to which every tracked object can go back by itself, except
/// for weights and moments. Those change only in an update, which needs no peer and comes after all
/// ranks have closed the step. So a survivor is at a point, or has an update that the next point
/// would have covered. The ranks take the earliest point that one of them can go back to, and that
/// one sends its state to those that cannot. If all have updated, they go on from there.
class Recovery {
 public:
  /// The disk's side of the job. Both are collective, and get the step that the job is at.
  struct Saving {
    std::function<void(std::int64_t)> after_rank_lost;
    std::function<void(std::int64_t)> before_exit;
  };

  Recovery(const Group& group, TrackedObjects objects, Saving saving, std::optional<bool> copies,
           const Call& call);
  Recovery(const Recovery&) = delete;
  Recovery& operator=(const Recovery&) = delete;
  ~Recovery();

  /// Collective. Calls `loop` until it has returned on all ranks, and gives its result.
  int run(const std::function<int()>& loop, std::int64_t step);
  /// Collective. Throws to leave the loop when a rank is to join.
  void commit(std::int64_t step, const Call& call);

  std::int64_t step() const { return point_.step; }

 private:
  struct RollbackPoint {
    std::int64_t number = 0;
    int generation = 0;  ///< With the number, it tells this point from all others of the job.
    std::int64_t step = 0;
    std::int64_t stride = 1;  ///< From the step of the one before.

    PerRankState::Table parts;
    /// Whether the ranks have exchanged `parts` at the point. If not, only that at `place`, which
    /// is this rank's, is known to be up to date.
    bool complete = false;
    int place = 0;
    bool part_changed = false;  ///< Since the exchange before the update.

    std::vector<StateCopy> objects;
    std::vector<at::Tensor> generators;
    std::optional<Value> copy;  ///< Of all state, in a loop that takes several steps per commit.
  };

  /// Where a rank is, when the ranks meet again. Lower is better.
  enum class RecoveryStatus : std::uint8_t { AtPoint, Updated, Diverged, Joining };
  struct Report;

  void set_point(std::int64_t step);
  void copy_objects();
  /// Collective. Returns whether a rank is to join.
  bool complete_point(const std::string& own_part, const Call& call);
  void rewind();

  /// What to give regroup() for the exception that is being handled. Throws that again if it has
  /// nothing to do with a change of the ranks.
  std::exception_ptr cause_of_interruption();
  /// Collective. Returns false if the job has saved and must end.
  bool recover(std::exception_ptr failure);
  RecoveryStatus status();
  /// Collective.
  void agree_on_state();
  Value make_plan(const std::vector<Report>& reports, bool goes_on);
  void take_peers_state(const Value& state);

  const Group& group_;
  TrackedObjects objects_;  ///< Less those of `parts_`.
  std::list<ReplicaRollback> replicas_;
  Saving saving_;
  Call call_;
  std::string names_;
  PerRankState parts_;
  RollbackPoint point_;
  bool chooses_;
  /// Whether points copy all state. If this `chooses_`, they do until a commit has followed a step.
  std::optional<bool> copies_;
  int place_ = 0;  ///< This rank's in the last exchange of parts.
  bool admitting_ = false;
};

}  // namespace allstep::detail
