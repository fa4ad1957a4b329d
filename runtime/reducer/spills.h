#pragma once

#include <allstep/group.h>

#include <map>
#include <vector>

#include "runtime/kernels/kernels.h"
#include "runtime/reducer/parameters.h"

namespace allstep::detail {

/// The gradients of a step that no bucket takes: sparse ones, and dense ones whose parameter has no
/// bucket or one that has left. The ranks sum them once the step has closed.
class Spills {
 public:
  Spills(const Parameters& parameters, at::Device device)
      : parameters_(parameters), device_(device) {}

  /// Gives a parameter a dense spill of zeros, unless it has one.
  void keep_dense(int parameter);
  void add_dense(int parameter, const at::Tensor& gradient, const Factor& scale);
  void add_sparse(int parameter, const at::Tensor& gradient, const Factor& scale);

  /// Ends this rank's adding. Returns the values that it will send, each with its parameter.
  std::vector<std::pair<int, at::Tensor>> finish();

  struct Sum {
    at::Tensor dense;       ///< Undefined if no rank has spilled a dense gradient.
    at::Tensor sparse;      ///< Undefined if the gradient is dense and no rank has entries.
    bool is_dense = false;  ///< Whether any rank has had a dense gradient, spilled or not.
  };
  /// Collective. The sum for each of the `spilled` parameters, which all ranks name alike.
  /// `is_dense` says of each parameter whether this rank has had a dense gradient.
  std::vector<Sum> all_reduce(const Group& group, const std::vector<int>& spilled,
                              const std::vector<bool>& is_dense, const Call& call);

 private:
  struct Spill {
    at::Tensor dense;
    /// What has come. A device may read these on another stream, so they outlive their sum.
    std::vector<at::Tensor> pieces;
    at::Tensor sparse;
  };

  Error unlike_dimensions(int parameter) const;

  const Parameters& parameters_;
  at::Device device_;
  std::map<int, Spill> spills_;
};

}  // namespace allstep::detail
