#pragma once

#include <allstep/detail/stateful.h>

#include <optional>
#include <string>
#include <vector>

namespace allstep::detail {

/// This rank's part of one sharded parameter.
struct ParameterShard {
  std::string name;
  /// Shares the parameter's memory. Its dimensions are in the order of `place.strides`.
  at::Tensor local;
  ShardInfo place;
  bool is_alias = false;    ///< An earlier name stands for the same parameter.
  bool is_replica = false;  ///< A lower rank has the same part.
};

/// The parameters of a model that FSDP2 has spread over the ranks. They have no buckets: FSDP2
/// gathers them and sums their gradients, and a step only says when, and how much each counts.
class ShardedParameters {
 public:
  virtual ~ShardedParameters() = default;

  /// In the order of the model's named parameters.
  virtual std::vector<ParameterShard> shards() const = 0;
  /// Collective. Puts one parameter together.
  virtual at::Tensor whole(const std::string& name) const = 0;
  /// A number that all ranks have for the parameter which `leaf` is the gathered form of.
  virtual std::optional<int> find(const at::Tensor& leaf) const = 0;

  /// Collective. Takes part in a gather or a sum that another rank has asked for in a meeting.
  virtual void serve(std::int64_t request) = 0;

  /// From now on the sums of the gradients are the step's, and stay out of `.grad`.
  virtual void open_step() = 0;
  /// The gradients of this rank's next backward count `factor` times.
  virtual void begin_backward(double factor) = 0;
  /// Sums what backward has left on this rank, if it is due. The other ranks must be serving.
  virtual void end_micro_batch(bool is_last) = 0;

  struct NotFinite {
    std::vector<int> ranks;  ///< Those to blame, which are none if all sums are finite.
    std::string parameter;   ///< The first in which this rank has seen it, if any.
  };
  /// Collective, and waits for the device.
  virtual NotFinite find_not_finite() = 0;
  /// Collective. Divides the step's gradients by each of `divisors`, and adds them to `.grad`.
  /// Returns the parameters that have got one.
  virtual std::vector<at::Tensor> commit_step(const std::vector<at::Tensor>& divisors,
                                              const std::vector<int>& ranks_with_samples) = 0;
  /// Forgets the step's gradients, and with `clears_grad` those of earlier steps too.
  virtual void drop_step(bool clears_grad) = 0;

  /// Collective. The 2-norm of all `.grad`, in float64 on the group's device.
  virtual at::Tensor gradient_norm() = 0;
  virtual void divide_gradients(const at::Tensor& divisor) = 0;
};

}  // namespace allstep::detail
