#pragma once

#include <allstep/group.h>

#include "connection.h"
#include "timeline.h"

namespace allstep::detail {

struct GroupState {
  explicit GroupState(Connection connection) : connection(std::move(connection)) {}

  Communicator& host() const { return *connection.host; }
  Communicator& tensors() const { return *connection.tensors; }
  const Ordering& ordering() const { return *connection.ordering; }

  /// Blocks until a collective on host memory has ended.
  void wait(const WorkPtr& work);
  /// Makes later tensor operations see the result of a collective on the group's device.
  void join(const WorkPtr& work);

  Connection connection;
  Timeline timeline;
  std::atomic<double> seconds_waited = 0;

  /// How often a collective has been part of a model's forward, and how many of their backward
  /// nodes exist. A step that may run one must not launch buckets in between.
  std::atomic<std::uint64_t> graph_collectives_run = 0;
  std::atomic<int> graph_collectives_alive = 0;
};

}  // namespace allstep::detail
