#include "runtime/reducer/block.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

namespace allstep::detail {
namespace {

Allocation allocate(GroupState& group, std::size_t bytes, const Call& call) {
  if (group.connection.device.is_cpu()) return group.tensors().allocate(bytes, call);
  const at::Tensor memory = at::zeros({static_cast<std::int64_t>(bytes)},
                                      at::dtype(at::kByte).device(group.connection.device));
  return {std::make_shared<c10::Storage>(memory.storage()),
          static_cast<std::byte*>(memory.data_ptr())};
}

}  // namespace

std::optional<Precision> precision_of(at::ScalarType type) {
  if (type == at::kFloat) return Precision::Single;
  if (type == at::kDouble) return Precision::Double;
  return std::nullopt;
}

Block::Block(GroupState& group, std::shared_ptr<const Layout> layout, const Call& call)
    : layout_(std::move(layout)),
      device_(group.connection.device),
      memory_(allocate(group, layout_->bytes(), call)) {
  for (const Layout::Bucket& bucket : layout_->buckets()) {
    buckets_.push_back(wrap(memory_.data + bucket.offset, bucket.type, {bucket.count}, {1}));
  }
}

at::Tensor Block::tensor(int parameter) const {
  const Shape& shape = layout_->shape(parameter);
  return wrap(address(parameter), shape.type, shape.sizes, shape.strides);
}

at::Tensor Block::elements(int parameter, Slice slice) const {
  return wrap(address(parameter, slice.begin), layout_->shape(parameter).type, {slice.count}, {1});
}

void Block::addresses(int parameter, std::int64_t element, std::vector<std::byte*>& result) const {
  const std::size_t offset = layout_->offset_of(parameter, element);
  result.clear();
  for (std::byte* peer : memory_.peers) result.push_back(peer + offset);
}

at::Tensor Block::wrap(std::byte* data, at::ScalarType type, at::IntArrayRef sizes,
                       at::IntArrayRef strides) const {
  return at::from_blob(
      data, sizes, strides, [owner = memory_.owner](void* /*data*/) {},
      at::dtype(type).device(device_), device_);
}

}  // namespace allstep::detail
