#pragma once

#include <allstep/value.h>

#include "common/file.h"
#include "runtime/verify/draws.h"

namespace allstep::detail {

/// What the runs of `allstep verify` compare of a step. Its tensors are on the CPU.
struct StepRecord {
  int replica = 0;
  bool applies = true;
  bool is_last = false;
  double epsilon = 0;  ///< Of the coarsest type that the step has computed in.
  at::Tensor loss;
  std::vector<double> counts;
  NamedTensors gradients;
  NamedTensors weights;     ///< A sample_of() each parameter of each replica.
  NamedTensors buffers;     ///< A sample_of() each.
  NamedTensors layers;      ///< The ForwardLog's sums, over all ranks.
  NamedTensors attributes;  ///< The ForwardLog's, on this rank.
  NamedTensors generators;  ///< The same.
  DrawLog draws;

  bool has_overflowed() const;

  void save(const Path& file) const;
  /// Its lists may come back in another order.
  static StepRecord load(const Path& file);
};

/// Undefined if there is no such name.
at::Tensor find_tensor(const NamedTensors& tensors, const std::string& name);

/// A vector in float64 on the CPU.
at::Tensor as_doubles(const at::Tensor& tensor);
/// A copy of a few thousand evenly spread elements at most, on the CPU.
at::Tensor sample_of(const at::Tensor& tensor);
/// 0 for a type that does not round.
double epsilon_of(at::ScalarType type);

}  // namespace allstep::detail
