#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "runtime/group/group_state.h"
#include "runtime/kernels/simd.h"
#include "runtime/reducer/layout.h"

namespace allstep::detail {

/// Nothing for a type that the kernels do not take.
std::optional<Precision> precision_of(at::ScalarType type);

/// Zeroed memory for a Layout, on the group's device. On shared memory peers can address it.
///
/// The tensors that it hands out keep it alive. They are no autograd views, and each has a storage
/// of its own, so that they behave like any other parameter or gradient.
class Block {
 public:
  /// Collective.
  Block(GroupState& group, std::shared_ptr<const Layout> layout, const Call& call);

  const Layout& layout() const { return *layout_; }
  bool laid_out_like(const Block& other) const { return layout_ == other.layout_; }
  const std::shared_ptr<const Layout>& shared_layout() const { return layout_; }
  bool shared() const { return !memory_.peers.empty(); }

  const at::Tensor& bucket(int index) const { return buckets_[index]; }
  /// With the parameter's sizes and strides.
  at::Tensor tensor(int parameter) const;
  /// One-dimensional.
  at::Tensor elements(int parameter, Slice slice) const;

  std::byte* address(int parameter, std::int64_t element = 0) const {
    return memory_.data + layout_->offset_of(parameter, element);
  }
  /// The same element on every rank, in rank order. The block must be shared().
  void addresses(int parameter, std::int64_t element, std::vector<std::byte*>& result) const;

 private:
  at::Tensor wrap(std::byte* data, at::ScalarType type, at::IntArrayRef sizes,
                  at::IntArrayRef strides) const;

  std::shared_ptr<const Layout> layout_;
  at::Device device_;
  Allocation memory_;
  std::vector<at::Tensor> buckets_;
};

}  // namespace allstep::detail
