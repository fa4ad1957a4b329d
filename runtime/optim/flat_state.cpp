#include "runtime/optim/flat_state.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "runtime/base/free_pages.h"

namespace allstep::detail {

FlatState::FlatState(const Group& group, const Exchange& exchange, bool widened, const Call& call)
    : layout_(exchange.block().shared_layout()),
      device_(exchange.block().device()),
      widened_(widened),
      part_(exchange.sharded() ? group.rank() : 0),
      parts_(exchange.sharded() ? group.size() : 1),
      buckets_(layout_->buckets().size()) {
  if (parts_ == 1 || exchange.block().peers().empty()) return;
  std::size_t bytes = 0;
  for (int index = 0; index < std::ssize(buckets_); ++index) {
    offsets_.push_back(bytes);
    bytes += layout_->buckets()[index].count / parts_ * c10::elementSize(type_of(index));
  }
  shared_ = group.state().tensors().allocate(bytes, call);
}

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

at::ScalarType FlatState::type_of(int bucket) const {
  const at::ScalarType type = layout_->buckets()[bucket].type;
  return widened_ ? c10::promoteTypes(type, at::kFloat) : type;
}

at::Tensor FlatState::shared_part(int bucket, int part) const {
  return at::from_blob(
      shared_.peers[part] + offsets_[bucket], {layout_->buckets()[bucket].count / parts_},
      [owner = shared_.owner](void* /*data*/) {}, at::dtype(type_of(bucket)));
}

const at::Tensor& FlatState::bucket(int index) {
  if (!buckets_[index].defined()) {
    buckets_[index] = shared_.peers.empty() ? at::zeros({layout_->buckets()[index].count / parts_},
                                                        at::dtype(type_of(index)).device(device_))
                                            : shared_part(index, part_);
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

// Peers write their parts only within an update, which cannot go on without this rank.
void FlatState::read_bucket(int index, const Group& group, const Visitor& visit,
                            const Call& call) const {
  at::Tensor all = buckets_[index];
  if (!all.defined()) return;
  if (!is_readable()) {
    all = group.all_gather(all, call.as("optimizer state")).view(-1);
  } else if (parts_ > 1) {
    std::vector<at::Tensor> parts(parts_);
    for (int part = 0; part < parts_; ++part) parts[part] = shared_part(index, part);
    all = at::cat(parts);
  }
  for (const int parameter : layout_->buckets()[index].parameters) {
    if (!has(parameter)) continue;
    const Shape& shape = layout_->shape(parameter);
    visit(parameter, all.as_strided(shape.sizes, shape.strides, layout_->begin_of(parameter)));
  }
}

void FlatState::read(const Group& group, const Visitor& visit, const Call& call) const {
  for (int index = 0; index < std::ssize(buckets_); ++index) read_bucket(index, group, visit, call);
}

void FlatState::take_from(FlatState old, const Group& group, const Call& call) {
  const Visitor take = [&](int parameter, const at::Tensor& whole) {
    old.slices_[parameter].reset();
    if (layout_->has(parameter) && whole.sizes() == layout_->shape(parameter).sizes) {
      assign(parameter, whole);
    }
  };
  for (int index = 0; index < std::ssize(old.buckets_); ++index) {
    old.read_bucket(index, group, take, call);
    old.buckets_[index].reset();
    // The slices' small allocations split what each bucket frees, so the next cannot reuse it.
    if (device_.is_cpu()) return_free_pages();
  }
}

}  // namespace allstep::detail
