#pragma once

#include <allstep/replica.h>

#include <memory>
#include <set>

#include "runtime/nn/replica_norms.h"
#include "runtime/reducer/reducer.h"
#include "runtime/replica/consistency_check.h"
#include "runtime/replica/grad_scaler.h"
#include "runtime/replica/loss_history.h"
#include "runtime/replica/micro_batch.h"
#include "runtime/replica/rng_streams.h"
#include "runtime/replica/tracked_model.h"
#include "runtime/replica/update.h"

namespace allstep::detail {

class Step;

/// The parts of a Replica, which last from step to step. A Step drives them.
struct ReplicaState {
  /// Collective.
  ReplicaState(Group group, Model module, const ReplicaOptions& options, const Call& call);
  ~ReplicaState();

  /// Forgets a step that has begun, as when its connection has failed.
  void drop_step();

  /// Collective. Opens a step of several micro-batches.
  void begin_step(Declaration declaration, const Call& call);
  /// Collective if it opens or ends a step. No losses stand for skip(). Outside begin_step(), a
  /// call that is not `last` begins a step in which each micro-batch is a mean over the ranks by
  /// itself.
  void backward(const MicroBatch& micro_batch, const Call& call);
  /// Collective. Ends such a step, if one is open, although more micro-batches were to come.
  void finish_step(const Call& call);
  /// Throws if a step has begun and not ended.
  void require_between_steps(const char* action, const Call& call) const;

  /// Whether the module has changed on this rank, or has a trainable parameter without a bucket.
  bool model_has_changed();
  /// Collective. Makes all parts follow the module. Returns the indices whose tensor is another.
  std::vector<int> sync_parameters(const Call& call);
  /// Collective, between steps. sync_parameters() if any rank needs it; new ones get rank 0's
  /// values.
  void sync_model(const Call& call);
  /// Collective, between steps. Lays the buckets out for the optimizer, with one for each of
  /// `also`.
  void lay_out(const std::vector<int>& also, const Call& call);

  StateDict state_dict(Scope scope);
  void load_state_dict(const StateSource& source, Scope scope);
  /// For a job that resumes from a framework's checkpoint, so that its random streams go on.
  void continue_at(std::int64_t steps_done);

  /// The last step's result. It waits for the device if steps can be skipped.
  LastStep& read_last_step();
  /// Keeps the collectives of a group's replicas apart.
  Call labelled(const Call& call, const char* what) const;
  /// On rank 0, the first time that it is called for a `topic`.
  void warn_once(const char* topic, const std::function<std::string()>& message);

  const Group group;
  const ReplicaOptions options;
  TrainingContext& context;
  const int number;  ///< Among the group's replicas, from 1.
  GradScaler scaler;
  TrackedModel model;
  ReplicaNorms norms;
  RngStreams rng;
  Reducer reducer;
  ConsistencyCheck check;
  std::int64_t steps = 0;  ///< How many have ended.
  Update update;

  std::unique_ptr<Step> step;      ///< From a step's first call to its last.
  bool has_begun_another = false;  ///< Since the last step ended, even if it was then dropped.
  LastStep last_step;
  LossHistory losses;
  int steps_without_gradient = 0;            ///< In a row.
  std::uint64_t graph_collectives_seen = 0;  ///< When the last step ended.
  /// Of the connection that the buckets belong to. Unset once that has failed.
  std::optional<int> generation;

 private:
  void require_membership(const Call& call) const;
  void start_step(std::optional<Declaration> declaration, const Call& call);
  /// Runs a part of the step, and ends the step if that was the last part or has failed.
  void advance(const std::function<void()>& part, const Call& call);

  std::set<std::string_view> warned_;
};

}  // namespace allstep::detail
