#pragma once

#include <allstep/replica.h>

#include <memory>

#include "runtime/nn/norm_meetings.h"

namespace allstep::detail {

/// False if stock layers can stay as they are, since the group has one rank and cannot grow.
bool may_have_several_ranks(const Group& group);

/// A replica's batch norm layers: whose statistics the stock ones use, and how this rank serves
/// their collectives on other ranks while it is not in the model itself. Serving them
/// also serves the sharded parameters of the group's replicas.
class ReplicaNorms {
 public:
  /// Collective. `replica` is its number in the group.
  ReplicaNorms(const Group& group, const Model& model, int replica,
               std::optional<BatchNormMode> chosen, const Call& call);

  /// "sync" or "local", for a checkpoint.
  const char* mode_name() const;
  /// Takes a saved job's mode, unless the user has chosen one, and returns whether that changed
  /// anything. If so, follow() must come before the next forward pass.
  bool resume(const std::string& saved);

  /// Collective. Follows a change of the model, the mode or the ranks. `after_forward` makes it an
  /// error that a layer has not been known until now.
  void follow(bool after_forward, const Call& call);

  /// Collective. Serves until all ranks have ended their forward passes. A loop calls it if it has
  /// collectives of its own between forward and backward.
  void serve_until_idle(const Call& call);
  /// Collective. The same, at the start of a micro-batch's backward. `expects_more`
  /// says that this rank has later micro-batches, or collectives in its graph.
  void serve_forward(bool expects_more, const Call& call);
  /// Whether serve_backward() will meet the other ranks. Until then no bucket may leave unplanned.
  bool serves_backward() const { return serves_backward_; }
  /// Collective. Serves until all ranks have ended the micro-batch. After this rank's last one, it
  /// goes on through those that the others have left.
  void serve_backward(bool is_last, bool had_samples, const Call& call);
  /// Collective if any replica of the group is sharded. Comes after each batch of an evaluation,
  /// and with `has_ended` once more after all of them.
  void serve_evaluation(bool has_ended, const Call& call);
  /// Collective. Returns when it is the turn of this `request` of ShardedParameters::serve().
  void request_shards(std::uint32_t request, const Call& call);

 private:
  std::vector<SyncedLayer> list_layers();
  bool holds_meetings() const;
  static void serve_shards(Comm& group, std::int64_t request);
  /// Serves until all ranks are idle, and returns whether any of them will return.
  bool serve(bool will_return, const Call& call);

  const Group& group_;
  const Model& model_;
  const int replica_;
  NormMeetings& meetings_;
  const bool is_chosen_;
  BatchNormMode mode_;
  bool has_layers_ = false;
  std::string late_layer_;  ///< One that has been listed, but not followed yet.
  bool serves_backward_ = false;
  bool has_left_rows_out_ = false;  ///< Of a backward pass that this rank has only served.
  /// The group knows its replicas by this, for as long as they live.
  const std::shared_ptr<ReplicaNorms*> handle_ = std::make_shared<ReplicaNorms*>(this);
};

}  // namespace allstep::detail
