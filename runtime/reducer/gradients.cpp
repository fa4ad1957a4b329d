#include "runtime/reducer/gradients.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "common/text.h"

namespace allstep::detail {
namespace {

/// A tensor like `parameter` whose elements cannot be read or written.
at::Tensor make_stand_in(const at::Tensor& parameter) {
  at::Tensor stand_in = at::from_blob(
      nullptr, parameter.sizes(), parameter.strides(), [](void* /*data*/) {}, parameter.options(),
      parameter.device());
  stand_in.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "allstep: this gradient is sharded across the ranks, so .grad cannot be used. Clip it with "
      "the replica's clip_grad_norm(), or turn the optimizer's sharding off.");
  return stand_in;
}

}  // namespace

Gradients::Gradients(GroupState& group, NamedTensors parameters, std::size_t bucket_bytes)
    : group_(group),
      parameters_(std::move(parameters)),
      bucket_bytes_(bucket_bytes),
      stand_ins_(parameters_.size()) {
  for (const auto& [name, tensor] : parameters_) {
    shapes_.push_back(
        {tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec(), tensor.numel()});
  }
}

Gradients::Form Gradients::form_after_step() const {
  if (owner_ == nullptr) return Form::Whole;
  return native_ && block_->shared() ? Form::Addend : Form::Sliced;
}

std::shared_ptr<const Layout> Gradients::plan(const std::vector<int>& order) const {
  for (const int index : order) {
    const at::ScalarType type = shapes_[index].type;
    if (!precision_of(type) && type != at::kHalf && type != at::kBFloat16) {
      throw Error(concat("parameter ", name(index), " is ", type,
                         ": only float64, float32, float16 and bfloat16 can be trained"));
    }
  }
  return std::make_shared<Layout>(shapes_, order, bucket_bytes_, group_.host().size());
}

void Gradients::lay_out(std::shared_ptr<const Layout> layout, const Call& call) {
  views_.assign(count(), {});
  block_.reset();
  block_.emplace(group_, std::move(layout), call);
  native_ = group_.host_computes();
  for (int index = 0; index < count(); ++index) {
    if (!block_->layout().has(index)) continue;
    views_[index] = block_->tensor(index);
    native_ = native_ && precision_of(shapes_[index].type);
  }
}

void Gradients::check_unchanged(const Call& call) const {
  for (int index = 0; index < count(); ++index) {
    const at::Tensor& tensor = parameter(index);
    if (tensor.scalar_type() != shapes_[index].type || tensor.sizes() != shapes_[index].sizes ||
        tensor.device() != group_.connection.device) {
      throw Error(concat("at ", call.place(), ", parameter ", name(index),
                         " has another type, shape or device than when the Replica was made: "
                         "convert the model first"));
    }
  }
}

void Gradients::shard_for(const void* owner) {
  if (owner == nullptr && form_ != Form::Whole) discard();
  owner_ = owner;
}

bool Gradients::is_ours(int index) const {
  const at::Tensor& gradient = parameter(index).grad();
  return gradient.is_same(stand_ins_[index]) ||
         (gradient.is_same(views_[index]) && gradient.const_data_ptr() == block_->address(index));
}

void Gradients::make_addends() {
  for (int index = 0; index < count(); ++index) {
    if (!views_[index].defined()) continue;
    const bool ours = parameter(index).grad().defined() && is_ours(index);
    // Assigning to .grad.data points the view elsewhere.
    if (views_[index].const_data_ptr() != block_->address(index)) {
      views_[index] = block_->tensor(index);
    }
    if (!ours) continue;
    parameter(index).mutable_grad() = views_[index];
    if (form_ == Form::Addend) continue;
    const Slice own = own_slice(index);
    const std::int64_t end = own.begin + own.count;
    if (own.begin > 0) block_->elements(index, {0, own.begin}).zero_();
    if (end < shapes_[index].count) {
      block_->elements(index, {end, shapes_[index].count - end}).zero_();
    }
    if (pending_scale_ != 1) block_->elements(index, own).mul_(pending_scale_);
  }
  form_ = Form::Whole;  // As it is if the step fails, and leaves no gradients.
  pending_scale_ = 1;
}

void Gradients::publish(const std::vector<std::uint8_t>& used, Form form) {
  form_ = form;
  for (int index = 0; index < count(); ++index) {
    if (used[index] == 0) continue;
    if (form != Form::Whole && !stand_ins_[index].defined()) {
      stand_ins_[index] = make_stand_in(parameter(index));
    }
    parameter(index).mutable_grad() = form == Form::Whole ? views_[index] : stand_ins_[index];
  }
}

void Gradients::discard() {
  for (int index = 0; index < count(); ++index) parameter(index).mutable_grad().reset();
  pending_scale_ = 1;
}

std::vector<int> Gradients::present(bool must_be_ours, const Call& call) {
  std::vector<int> indices;
  for (int index = 0; index < count(); ++index) {
    at::Tensor& gradient = parameter(index).mutable_grad();
    if (!gradient.defined() || !views_[index].defined()) continue;
    if (!is_ours(index)) {
      if (must_be_ours || owner_ != nullptr) {
        throw Error(concat("at ", call.place(), ", the gradient of ", name(index),
                           " is this rank's alone: call the replica's backward(), not the loss's"));
      }
      views_[index] = block_->tensor(index).copy_(gradient.detach().to_dense());
      gradient = views_[index];
    }
    indices.push_back(index);
  }
  return indices;
}

at::Tensor Gradients::squares_of_own_slices(const std::vector<int>& indices) {
  double total = 0;
  std::vector<std::byte*> sources;
  std::vector<at::Tensor> slices;
  for (const int index : indices) {
    const Slice own = own_slice(index);
    if (own.count == 0) continue;
    if (!native_) {
      slices.push_back(block_->elements(index, own));
      continue;
    }
    std::byte* mine = block_->address(index, own.begin);
    sources.assign(1, mine);
    if (form_ == Form::Addend) block_->addresses(index, own.begin, sources);
    total += sum_and_square(*precision_of(shapes_[index].type), sources, mine, own.count);
  }
  if (slices.empty()) {
    return at::full({}, total, at::dtype(at::kDouble).device(group_.connection.device));
  }
  return at::stack(at::_foreach_norm(slices, 2, at::kDouble)).square().sum();
}

// Even whole gradients are measured in slices: that shares the work, and all ranks get the same
// bits.
at::Tensor Gradients::clip(const Group& group, double max_norm, const Call& call) {
  const std::vector<int> indices = present(/*must_be_ours=*/false, call);
  const at::Tensor squares = squares_of_own_slices(indices);
  if (form_ == Form::Addend) form_ = Form::Sliced;
  group.all_reduce(squares, ReduceOp::Sum, call);
  at::Tensor norm = squares.sqrt_().mul_(pending_scale_);
  const at::Tensor factor = norm.add(1e-6).reciprocal_().mul_(max_norm).clamp_max_(1);

  if (native_ && form_ == Form::Sliced) {
    pending_scale_ *= factor.item<double>();
  } else if (!indices.empty() && !(group_.host_computes() && factor.item<double>() == 1)) {
    for (int bucket = 0; bucket < std::ssize(layout().buckets()); ++bucket) {
      block_->bucket(bucket).mul_(factor);
    }
  }
  return norm;
}

}  // namespace allstep::detail
