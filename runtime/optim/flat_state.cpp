#include "runtime/optim/flat_state.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

namespace allstep::detail {

FlatState::FlatState(const Exchange& exchange, int rank, int ranks, bool widened)
    : layout_(exchange.block().shared_layout()),
      device_(exchange.block().device()),
      widened_(widened),
      part_(exchange.sharded() ? rank : 0),
      parts_(exchange.sharded() ? ranks : 1),
      buckets_(layout_->buckets().size()) {}

bool FlatState::has(int parameter) const {
  return parameter < std::ssize(slices_) && slices_[parameter].defined();
}

std::size_t FlatState::bytes() const {
  std::size_t total = 0;
  for (const at::Tensor& bucket : buckets_) total += bucket.defined() ? bucket.nbytes() : 0;
  return total;
}

Slice FlatState::slice(int parameter) const {
  return parts_ > 1 ? layout_->slice_of(parameter, part_)
                    : Slice{0, layout_->shape(parameter).count};
}

const at::Tensor& FlatState::bucket(int index) {
  if (!buckets_[index].defined()) {
    const Layout::Bucket& planned = layout_->buckets()[index];
    const at::ScalarType type =
        widened_ ? c10::promoteTypes(planned.type, at::kFloat) : planned.type;
    buckets_[index] = at::zeros({planned.count / parts_}, at::dtype(type).device(device_));
  }
  return buckets_[index];
}

at::Tensor FlatState::slice_in(const at::Tensor& bucket, int parameter) const {
  const Slice own = slice(parameter);
  const std::int64_t begin = layout_->begin_of(parameter) + own.begin - part_ * bucket.numel();
  return bucket.narrow(0, own.count > 0 ? begin : 0, own.count);
}

const at::Tensor& FlatState::of(int parameter) {
  if (!has(parameter)) {
    slices_.resize(std::max<std::size_t>(slices_.size(), parameter + 1));
    slices_[parameter] = slice_in(bucket(layout_->bucket_of(parameter)), parameter);
  }
  return slices_[parameter];
}

void FlatState::assign(int parameter, const at::Tensor& whole) {
  const Shape& shape = layout_->shape(parameter);
  const at::Tensor ordered = whole.strides() == shape.strides
                                 ? whole
                                 : whole.new_empty_strided(shape.sizes, shape.strides).copy_(whole);
  const Slice own = slice(parameter);
  of(parameter).copy_(ordered.as_strided({own.count}, {1}, ordered.storage_offset() + own.begin));
}

void FlatState::forget(int parameter) {
  if (has(parameter)) std::exchange(slices_[parameter], {}).zero_();
}

void FlatState::take_from(FlatState old, const Group& group, const Call& call) {
  for (int index = 0; index < std::ssize(old.buckets_); ++index) {
    at::Tensor all = std::exchange(old.buckets_[index], {});
    if (!all.defined()) continue;
    if (old.parts_ > 1) all = group.all_gather(all, call.as("optimizer state")).view(-1);
    for (const int parameter : old.layout_->buckets()[index].parameters) {
      const Shape& shape = old.layout_->shape(parameter);
      if (!old.has(parameter)) continue;
      old.slices_[parameter].reset();
      if (!layout_->has(parameter) || layout_->shape(parameter).sizes != shape.sizes) continue;
      assign(parameter,
             all.as_strided(shape.sizes, shape.strides, old.layout_->begin_of(parameter)));
    }
  }
}

}  // namespace allstep::detail
