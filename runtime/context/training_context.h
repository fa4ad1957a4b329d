#pragma once

#include <atomic>
#include <string>

#include <c10/util/ScopeExit.h>
#include "runtime/comm/comm.h"
#include "runtime/context/hidden_collectives.h"

namespace allstep::detail {

/// The collectives that are part of a model, such as BatchNorm's. A step that may run one must
/// not send buckets in between. Sub-groups share this, since a replica on one may hold a layer on
/// another.
struct GraphCollectives {
  std::atomic<std::uint64_t> run = 0;  ///< How many forward has run.
  std::atomic<int> alive = 0;          ///< How many of their backward nodes exist.

  // Set while each rank runs its micro-batches at a pace of its own.
  bool norms_are_local = false;  ///< BatchNorm sees one micro-batch, and needs no collective.
  std::string refusal;           ///< If not empty, what a collective throws in place of running.
};

/// What the replicas, layers and checkpoints of one group must know of each other.
struct TrainingContext {
  static TrainingContext& of(Comm& group) { return group.attachments.get<TrainingContext>(group); }
  explicit TrainingContext(const Comm& group)
      : graph_collectives(group.family_attachments->get<GraphCollectives>()) {}

  /// Whether a collective whose result nobody needs may hide the PeerError that it has met. That
  /// lets a rank that has updated its weights reach its commit, which meets the error again.
  bool defers_peer_error() { return peer_errors_to_defer-- > 0; }
  /// Adds the collectives that are made while the result lives to `deferring_calls`.
  auto count_deferring_calls(const Comm& group) {
    return c10::make_scope_exit(
        [this, &group, before = group.calls()] { deferring_calls += group.calls() - before; });
  }

  GraphCollectives& graph_collectives;
  HiddenCollectives hidden_collectives;
  /// Set by a replica while it runs backward, and called before each graph collective.
  std::function<void()> before_graph_collective;
  /// How many replicas are running backward: what it gives another's parameters is weighted too.
  std::atomic<int> backwards_running = 0;

  int replicas_made = 0;
  std::atomic<int> batch_norms_made = 0;
  int peer_errors_to_defer = 0;
  std::uint64_t deferring_calls = 0;
  /// The loop has heard of a stop signal in this iteration, so it will save and not commit.
  bool is_stopping = false;
};

}  // namespace allstep::detail
