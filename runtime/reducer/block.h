#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "runtime/comm/comm.h"
#include "runtime/reducer/layout.h"

namespace allstep::detail {

/// Zeroed memory for a Layout, on the group's device. On shared memory peers can address it. On
/// GPUs it is registered with NCCL, if all ranks can do that.
///
/// The tensors that it hands out keep it alive, past the group's end too. They are no autograd
/// views, and each has a storage of its own, so that they behave like any other parameter or
/// gradient.
class Block {
 public:
  /// Collective.
  Block(Comm& group, std::shared_ptr<const Layout> layout, const Call& call);

  const Layout& layout() const { return *layout_; }
  const std::shared_ptr<const Layout>& shared_layout() const { return layout_; }
  at::Device device() const { return device_; }

  /// Bytes from this rank's block to each rank's. Empty unless they can be addressed.
  const std::vector<std::ptrdiff_t>& peers() const { return peers_; }

  const at::Tensor& bucket(int index) const { return buckets_[index]; }
  /// With the parameter's sizes and strides. The first is always the same tensor, the other new.
  const at::Tensor& view(int parameter) const { return views_[parameter]; }
  at::Tensor new_view(int parameter) const;
  /// One-dimensional, `offset` bytes from this rank's.
  at::Tensor elements(int parameter, Slice slice, std::ptrdiff_t offset = 0) const;

  std::byte* address(int parameter) const { return memory_.data + layout_->offset_of(parameter); }

 private:
  at::Tensor wrap(std::byte* data, at::ScalarType type, at::IntArrayRef sizes,
                  at::IntArrayRef strides) const;

  std::shared_ptr<const Layout> layout_;
  at::Device device_;
  Allocation memory_;
  std::vector<std::ptrdiff_t> peers_;
  std::vector<at::Tensor> buckets_;
  std::vector<at::Tensor> views_;
};

}  // namespace allstep::detail
