#pragma once

#include "runtime/replica/replica_state.h"

namespace allstep::detail {

/// A replica's part in outliving a rank, for as long as this lives: it tells how far the replica
/// has gone since the last rollback point, and starts it anew on another connection.
class ReplicaRollback final : Update::Observer {
 public:
  /// `before_update` is collective, and comes once a step, before the weights change.
  ReplicaRollback(ReplicaState& replica, std::function<void(const Call&)> before_update);
  ReplicaRollback(const ReplicaRollback&) = delete;
  ReplicaRollback& operator=(const ReplicaRollback&) = delete;
  ~ReplicaRollback() override;

  ReplicaState& replica() const { return replica_; }

  /// On a GPU, synchronises the stream and throws if a collective has failed.
  void confirm_results() override;

  void set_point();
  std::int64_t steps_since_point() const { return replica_.steps - point_.steps; }
  std::int64_t updates_since_point() const { return replica_.update.count() - point_.updates; }
  /// True if an optimizer has stepped, or anything else has changed the weights, since the point.
  bool has_other_weights();
  /// Whether one step has ended since the point, and no other has begun.
  bool has_taken_one_step() const;
  bool has_unapplied_gradients() const;

  /// Lets go of the connection's work. Only on_reconfigure() makes the replica usable again.
  void abandon_step();
  Value plan_for_peers() const;
  /// Collective. Starts anew on the group's new connection, by one rank's plan_for_peers().
  void on_reconfigure(const Value& plan, const Call& call);

 private:
  struct Point {
    std::int64_t steps = 0;
    std::int64_t updates = 0;
    Fingerprints weights{{}};
  };

  void before_update(bool first, const Call& call) override;

  ReplicaState& replica_;
  Comm& comm_;
  std::function<void(const Call&)> before_update_;
  std::uint64_t confirmed_calls_ = 0;
  Point point_;
};

}  // namespace allstep::detail
