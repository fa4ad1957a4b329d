#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "runtime/reducer/exchange.h"

namespace allstep::detail {

/// One kind of an optimizer's state, such as a moment, laid out like the buckets: a flat tensor for
/// what this rank updates of each. A bucket gets its zeroed memory when it is first needed.
///
/// Sharded state lies in shared memory where there is any, so that one rank alone can read it all.
class FlatState {
 public:
  /// Collective if sharded. With `widened`, half types become float32.
  FlatState(const Group& group, const Exchange& exchange, bool widened, const Call& call);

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

  /// Whether this rank can get at the whole state without a collective.
  bool is_readable() const { return parts_ == 1 || !shared_.peers.empty(); }

  using Visitor = std::function<void(int parameter, const at::Tensor& whole)>;
  /// Collective unless is_readable(). Shows the whole state of each parameter that has any.
  void read(const Group& group, const Visitor& visit, const Call& call) const;

  /// Collective unless `old` is readable. Moves what `old` has here, where the sizes are still the
  /// same.
  void take_from(FlatState old, const Group& group, const Call& call);

 private:
  Slice slice(int parameter) const;
  at::ScalarType type_of(int bucket) const;
  at::Tensor shared_part(int bucket, int part) const;
  void read_bucket(int index, const Group& group, const Visitor& visit, const Call& call) const;

  std::shared_ptr<const Layout> layout_;
  at::Device device_;
  bool widened_;
  int part_;  ///< This rank's, of `parts_` of each bucket.
  int parts_;
  Allocation shared_;
  std::vector<std::size_t> offsets_;  ///< Of each bucket in `shared_`.
  std::vector<at::Tensor> buckets_;
  std::vector<at::Tensor> slices_;
};

}  // namespace allstep::detail
