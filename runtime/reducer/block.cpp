#include "runtime/reducer/block.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

namespace allstep::detail {
namespace {

Allocation allocate(Comm& group, std::size_t bytes, const Call& call) {
  const at::Device device = group.connection.device;
  if (device.is_cpu()) return group.tensors().allocate(bytes, call);
  const auto size = static_cast<std::int64_t>(bytes);
  const auto options = at::dtype(at::kByte).device(device);
  const auto all_agree = [&](bool own) {
    return group.reduce<std::uint8_t>({own}, ReduceOp::Min, call.as("registered memory"))[0] != 0;
  };
  Allocation registered =
      group.tensors().allocate_registered(bytes, group.stream_sync().current_stream(), all_agree);
  if (registered.owner) {
    at::for_blob(registered.data, size)
        .options(options)
        .target_device(device)
        .make_tensor()
        .zero_();
    return registered;
  }
  const at::Tensor memory = at::zeros({size}, options);
  return {std::make_shared<c10::Storage>(memory.storage()),
          static_cast<std::byte*>(memory.data_ptr())};
}

}  // namespace

Block::Block(Comm& group, std::shared_ptr<const Layout> layout, const Call& call)
    : layout_(std::move(layout)),
      device_(group.connection.device),
      memory_(allocate(group, layout_->bytes(), call)) {
  for (const std::byte* peer : memory_.peers) peers_.push_back(peer - memory_.data);
  for (const Layout::Bucket& bucket : layout_->buckets()) {
    buckets_.push_back(wrap(memory_.data + bucket.offset, bucket.type, {bucket.count}, {1}));
    for (const int parameter : bucket.parameters) {
      if (parameter >= std::ssize(views_)) views_.resize(parameter + 1);
      views_[parameter] = new_view(parameter);
    }
  }
}

at::Tensor Block::new_view(int parameter) const {
  const Shape& shape = layout_->shape(parameter);
  return wrap(address(parameter), shape.type, shape.sizes, shape.strides);
}

at::Tensor Block::elements(int parameter, Slice slice, std::ptrdiff_t offset) const {
  return wrap(memory_.data + layout_->offset_of(parameter, slice.begin) + offset,
              layout_->shape(parameter).type, {slice.count}, {1});
}

at::Tensor Block::wrap(std::byte* data, at::ScalarType type, at::IntArrayRef sizes,
                       at::IntArrayRef strides) const {
  return at::from_blob(
      data, sizes, strides, [owner = memory_.owner](void* /*data*/) {},
      at::dtype(type).device(device_), device_);
}

}  // namespace allstep::detail
