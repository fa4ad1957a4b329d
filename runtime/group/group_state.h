#pragma once

#include <allstep/group.h>
#include <unistd.h>

#include "runtime/data/samplers_in_use.h"
#include "runtime/group/connection.h"
#include "runtime/group/shared_settings.h"
#include "runtime/nn/hidden_collectives.h"
#include "runtime/tools/timeline.h"

namespace allstep::detail {

class DeviceTimer;

/// Shared by a group and its sub-groups, since a replica on one may hold a SyncBatchNorm on
/// another.
struct GraphCollectiveCounts {
  std::atomic<std::uint64_t> run = 0;
  std::atomic<int> alive = 0;
};

struct GroupState {
  explicit GroupState(Connection connection) : connection(std::move(connection)) {}
  /// A sub-group's.
  GroupState(Connection connection, const GroupState& parent)
      : connection(std::move(connection)), graph_collectives(parent.graph_collectives) {
    set_interrupt_check(parent.interrupt_check);
  }
  ~GroupState();

  /// Whether this process is a fork of the rank, and so has none of its threads.
  bool is_forked() const { return ::getpid() != process; }

  Communicator& host() const { return *connection.host; }
  Communicator& tensors() const { return *connection.tensors; }
  const Ordering& ordering() const { return *connection.ordering; }

  /// The job-wide id of a rank of this group: what errors and warnings must call it.
  int id_of(int rank) const { return host().members().id_of(rank); }
  std::vector<int> ids_of(std::vector<int> ranks) const {
    return host().members().ids_of(std::move(ranks));
  }

  /// Throws if a collective is known to have failed. It never waits, so on a device a failure may
  /// still come after it: call it before queuing an update, and after the last wait of a save.
  void throw_if_failed() const;

  /// Gates device work that is queued before a failure is known. The result is one element of
  /// `type` (kFloat or kBool), written at this point of the current stream: 1 if the group has
  /// failed by then, else 0. It is raised before an abort releases the streams, so whatever was
  /// joined earlier and is void shows in it. It costs a copy of 4 bytes, and no host wait.
  /// Undefined where join() blocks and throws, as on CPUs, and in a group of one.
  at::Tensor failure_flag(at::ScalarType type = at::kFloat) const;

  /// Throws, with what to do instead, if the current stream is being captured into a graph.
  void refuse_capture(const Call& call) const;

  /// Collective among the processes with `ids`, which become ranks 0, 1, ... Replaces the
  /// connection, which may have failed, with one of the next generation. No other thread may be in
  /// the group, and Work and Allocations of the old connection serve no more.
  void reconnect(const std::vector<int>& ids);

  /// Whether ranks may leave and join: the job has --min-ranks, and this is no sub-group. When one
  /// is lost, every collective of the others throws a PeerError, in sub-groups too.
  bool is_elastic() const { return connection.membership != nullptr; }

  /// Whether this process was started for a running job, and has yet to call caught_up(). Until its
  /// first regroup() its group is one of itself alone, in which it can build its model.
  bool is_joining() const;
  /// Says that this joiner now holds the job's state, and could pass it on.
  void caught_up() const;

  /// Whether a joiner waits in regroup(). It never blocks, and ranks learn it at different times,
  /// so they must agree on it. Call it once a step: it also frees the connections that are over.
  bool joiner_waits() const;

  /// Waits until all living ranks have called it, takes in the joiners that have, and returns with
  /// a working connection of a later generation. It tries again by itself if more are lost. Ranks
  /// keep their order, and joiners come last. Sub-groups, Work and Allocations serve no more.
  ///
  /// `failure` is what made this rank come: the others' collectives then fail too, and a rank that
  /// it blames for a timeout is killed unless it comes at once. It is thrown again if the job
  /// cannot go on, or is not elastic. Without one, to join or to admit, nobody is disturbed, but
  /// the device must have ended its collectives. Some ranks may give a failure and others none.
  Regrouped regroup(const std::exception_ptr& failure = {});

  /// Whether a collective whose result nobody needs may hide the PeerError that it has met. That
  /// lets a rank that has updated its weights reach its commit, which meets the error again.
  bool defers_loss() { return losses_to_defer-- > 0; }

  /// Has blocked threads call `check` a few times a second. If it throws, so does their collective.
  /// Sub-groups and later connections inherit it.
  void set_interrupt_check(const std::function<void()>& check);

  /// Tells the launcher of a PeerError that the ranks can survive, and that they have.
  void blame(int id);
  void withdraw_blame();

  /// Whether the host may read and write tensors on the group's device directly.
  bool host_computes() const { return connection.device.is_cpu() && !ordering().asynchronous(); }

  /// Blocks until a collective on host memory has ended.
  void wait(const WorkPtr& work);
  /// Makes later tensor operations see the result of a collective on the group's device.
  void join(const WorkPtr& work);

  /// Collective. Reduces a few host values, which outlive an interrupted wait.
  template <typename T>
  std::vector<T> reduce(std::vector<T> values, ReduceOp op, const Call& call) {
    static_assert(std::is_same_v<T, double> || std::is_same_v<T, std::int64_t> ||
                  std::is_same_v<T, std::uint8_t>);
    constexpr DataType kType = sizeof(T) == 1          ? DataType::UInt8
                               : std::is_integral_v<T> ? DataType::Int64
                                                       : DataType::Float64;
    const auto owned = std::make_shared<std::vector<T>>(std::move(values));
    wait(host().all_reduce({owned->data(), owned->size(), kType, owned}, op, call));
    return std::move(*owned);
  }

  const pid_t process = ::getpid();
  Connection connection;
  std::function<void()> interrupt_check;
  int replicas_made = 0;
  bool has_blamed = false;
  int losses_to_defer = 0;
  SharedSettings settings;
  SamplersInUse samplers{settings};
  std::atomic<int> batch_norms_made = 0;
  HiddenCollectives hidden_collectives;
  Timeline timeline;
  std::atomic<double> seconds_waited = 0;
  /// While set, it adds up how long the same waits leave the device idle.
  std::shared_ptr<DeviceTimer> wait_timer;

  const std::shared_ptr<GraphCollectiveCounts> graph_collectives =
      std::make_shared<GraphCollectiveCounts>();
  /// How often a collective has been part of a model's forward, and how many of their backward
  /// nodes exist. A step that may run one must not launch buckets in between.
  std::atomic<std::uint64_t>& graph_collectives_run = graph_collectives->run;
  std::atomic<int>& graph_collectives_alive = graph_collectives->alive;
  /// Set by a replica while it runs backward, and called by each of those nodes.
  std::function<void()> before_graph_collective;
  /// How many replicas are running backward: what it gives another's parameters is weighted too.
  std::atomic<int> backwards_running = 0;
};

}  // namespace allstep::detail
