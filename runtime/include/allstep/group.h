#pragma once

#include <ATen/core/Tensor.h>
#include <allstep/call.h>
#include <allstep/error.h>
#include <allstep/group_options.h>
#include <allstep/reduce_op.h>

#include <chrono>
#include <memory>
#include <optional>
#include <string_view>

namespace allstep {

namespace detail {
struct Connection;
struct Comm;
}  // namespace detail

/// The processes of one job, or some of them. Copies are handles to the same group, which ends with
/// the last of them.
///
/// A collective is a function that all ranks must call, in the same order, one thread at a time.
/// Tensors may be on the CPU or on device(); on a GPU the work is queued on the current stream.
class Group {
 public:
  /// Collective. Joins the job that allstep run, torchrun, mpirun or srun started. A process that
  /// was started alone is a group of one.
  static Group from_environment(const GroupOptions& options = {});

  explicit Group(detail::Connection connection);

  int rank() const;
  int size() const;
  int local_rank() const;
  int local_size() const;
  at::Device device() const;
  std::string_view backend() const;
  /// Whether this process was started for a running job with --min-ranks. Until it joins that, in
  /// Checkpoints::run(), it is rank 0 of a group of one, and must leave the job's files alone.
  bool joining() const;

  /// Collective, in place, not differentiable.
  void all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum,
                  const Call& call = {}) const;
  /// Collective, in place.
  void broadcast(const at::Tensor& tensor, int root = 0, const Call& call = {}) const;
  /// Collective. Stacks tensors of one shape in rank order; gather() takes any others.
  at::Tensor all_gather(const at::Tensor& tensor, const Call& call = {}) const;
  /// Collective.
  void barrier(const Call& call = {}) const;
  /// Collective. Whether `flag` is set on some rank.
  bool any(bool flag, const Call& call = {}) const;

  /// Collective. The group of the ranks that give this colour, in their order here and on the same
  /// devices; none for no colour. It may outlive this group. Its errors give job-wide ranks.
  ///
  /// Ranks that share several groups must call their collectives in the same order.
  std::optional<Group> split(std::optional<int> color, const Call& call = {}) const;

  /// Call this before long work that this rank does alone. Its peers then wait `extra` longer for
  /// its next collective.
  void extend_timeout(std::chrono::duration<double> extra) const;

  /// How long this rank has been blocked in collectives. A GPU's streams wait without blocking it.
  std::chrono::duration<double> time_waited() const;

  detail::Comm& state() const { return *state_; }

 private:
  Group(detail::Connection connection, const Group& parent);

  std::shared_ptr<detail::Comm> state_;
};

}  // namespace allstep
