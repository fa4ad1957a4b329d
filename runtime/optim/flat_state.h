#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "runtime/reducer/exchange.h"

namespace allstep::detail {

/// One kind of an optimizer's state, such as a moment, laid out like the buckets: a flat tensor for
/// what this rank updates of each. A bucket gets its zeroed memory when it is first needed.
class FlatState {
 public:
  /// With `widened`, half types become float32.
  FlatState(const Exchange& exchange, int rank, int ranks, bool widened);

  bool suits(const Exchange& exchange) const { return layout_ == exchange.block().shared_layout(); }
  bool has(int parameter) const;
  std::size_t bytes() const;

  const at::Tensor& bucket(int index);
  /// This rank's slice of a parameter.
  const at::Tensor& of(int parameter);
  /// The same elements of any tensor that is laid out like its bucket().
  at::Tensor slice_in(const at::Tensor& bucket, int parameter) const;

  /// `whole` has the parameter's sizes, and any type, strides and device.
  void assign(int parameter, const at::Tensor& whole);
  void forget(int parameter);

  /// Collective if sharded. Moves what `old` has here, where the sizes are still the same.
  void take_from(FlatState old, const Group& group, const Call& call);

 private:
  Slice slice(int parameter) const;

  std::shared_ptr<const Layout> layout_;
  at::Device device_;
  bool widened_;
  int part_;  ///< This rank's, of `parts_` of each bucket.
  int parts_;
  std::vector<at::Tensor> buckets_;
  std::vector<at::Tensor> slices_;
};

}  // namespace allstep::detail
