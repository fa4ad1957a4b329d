#pragma once

#include <exception>
#include <filesystem>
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
/// one sends its state to those that cannot.
///
/// That fails if all survivors can be interrupted between an update and its commit. A loop that
/// shows this, by a collective or by changing a rank's own state there, gets points that copy the
/// weights and moments too.
class Recovery {
 public:
  /// The disk's side of the job. The functions are collective, and get the step that the job is at.
  struct Saving {
    std::filesystem::path directory;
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
    std::optional<Value> copy;  ///< Of all state, in a loop that needs it.
  };

  /// Where a rank is, when the ranks meet again. Lower is better. One that is Stopping has
  /// taken one step since its point, and was about to save that and end.
  enum class RecoveryStatus : std::uint8_t { AtPoint, Stopping, Diverged, Joining };
  struct Report;

  /// Collective. What is added up to the update then counts, even if its rank does not commit.
  void before_update(const Call& call);
  /// The collectives so far whose failure would have thrown the program out of its loop.
  std::uint64_t interrupting_calls() const;
  bool needs_copy(const std::string& own_part) const;
  bool can_go_back();

  void set_point(std::int64_t step, std::string own_part);
  void copy_objects();
  /// The ranks have just exchanged their parts of the point.
  void complete_point();
  void rewind();

  /// What to give regroup() for the exception that is being handled. Throws that again if it has
  /// nothing to do with a change of the ranks.
  std::exception_ptr cause_of_interruption();
  /// Collective. Returns false if the job has saved and must end.
  bool recover(std::exception_ptr failure);
  RecoveryStatus status();
  /// Collective.
  void agree_on_state();
  [[noreturn]] void refuse_to_go_on(const char* reason) const;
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
  /// interrupting_calls() at the first update since the last commit.
  std::optional<std::uint64_t> calls_at_update_;
  bool chooses_;
  /// Whether points copy all state. If this `chooses_`, they do until a commit has followed a step.
  std::optional<bool> copies_;
  int place_ = 0;  ///< This rank's in the last exchange of parts.
  bool admitting_ = false;
};

}  // namespace allstep::detail
