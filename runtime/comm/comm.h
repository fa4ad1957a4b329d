#pragma once

#include <allstep/group.h>
#include <unistd.h>

#include "runtime/comm/attachments.h"
#include "runtime/comm/connection.h"
#include "runtime/comm/profiler.h"

namespace allstep::detail {

/// The inside of a Group: its connection, and the ways to wait for it. It only communicates.
struct Comm {
  explicit Comm(Connection connection) : connection(std::move(connection)) {}
  /// A sub-group's.
  Comm(Connection connection, const Comm& parent)
      : connection(std::move(connection)), family_attachments(parent.family_attachments) {
    set_interrupt_check(parent.interrupt_check_);
  }
  ~Comm();

  /// Whether this process is a fork of the rank, and so has none of its threads.
  bool is_forked() const { return ::getpid() != process_; }

  Communicator& host() const { return *connection.host; }
  Communicator& tensors() const { return *connection.tensors; }
  const StreamSync& stream_sync() const { return *connection.stream_sync; }

  /// A number that grows with each collective on this connection.
  std::uint64_t calls() const { return host().calls() + tensors().calls(); }

  /// The whole job's number for a rank of this group, by which messages must call it.
  int global_rank(int rank) const { return host().members().id_of(rank); }
  std::vector<int> global_ranks(std::vector<int> ranks) const {
    return host().members().ids_of(std::move(ranks));
  }

  /// Throws if a collective is known to have failed. It never waits, so on a device a failure may
  /// still come after it: call it before queuing an update, and after the last wait of a save.
  void throw_if_failed() const;

  /// Holds back device work that is queued before a failure is known. The result is one element of
  /// `type` (kFloat or kBool), written at this point of the current stream: 1 if the group has
  /// failed by then, else 0. It is raised before an abort releases the streams, so whatever was
  /// joined earlier and is void shows in it. It costs a copy of 4 bytes, and no host wait.
  /// Undefined where join() blocks and throws, as on CPUs, and in a group of one.
  at::Tensor failure_flag(at::ScalarType type = at::kFloat) const;

  /// Throws, with what to do instead, if the current stream is being captured into a graph.
  void refuse_capture(const Call& call) const;

  /// Whether ranks may leave and join: the job has --min-ranks, and this is no sub-group. When one
  /// is lost, every collective of the others throws a PeerError, in sub-groups too.
  bool is_elastic() const { return connection.membership != nullptr; }

  /// Only if is_elastic().
  Membership& membership() const { return *connection.membership; }
  /// Whether this process was started for a running job, and does not hold its state yet. Until its
  /// first regroup() its group is one of itself alone, in which it can build its model.
  bool is_joining() const { return is_elastic() && membership().is_joining(); }

  /// Waits until all living ranks have called it, takes in the joiners that have, and returns with
  /// a working connection of a later generation. It tries again by itself if more are lost. Ranks
  /// keep their order, and joiners come last. Sub-groups, Work and Allocations serve no more.
  ///
  /// `failure` is what made this rank come: the others' collectives then fail too, and a rank that
  /// it blames for a timeout is killed unless it comes at once. It is thrown again if the job
  /// cannot go on, or is not elastic. Without one, to join or to admit, nobody is disturbed, but
  /// the device must have ended its collectives. Some ranks may give a failure and others none.
  Regrouped regroup(const std::exception_ptr& failure = {});

  /// Has blocked threads call `check` a few times a second. If it throws, so does their collective.
  /// Sub-groups and later connections inherit it.
  void set_interrupt_check(const std::function<void()>& check);

  /// Tells the launcher of a PeerError that the ranks can survive, and that they have.
  void blame(int global_rank);
  void withdraw_blame();

  /// Whether the host may read and write tensors on the group's device directly.
  bool host_computes() const { return connection.device.is_cpu() && !stream_sync().asynchronous(); }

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

  Connection connection;
  Profiler profiler;
  /// Shared with the groups that this one was split from or into.
  const std::shared_ptr<Attachments> family_attachments = std::make_shared<Attachments>();
  Attachments attachments;

 private:
  const pid_t process_ = ::getpid();
  std::function<void()> interrupt_check_;
  bool has_blamed_ = false;
};

}  // namespace allstep::detail
