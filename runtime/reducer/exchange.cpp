// What the ways have in common, and the all-reduce.

#include "runtime/reducer/exchange.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <array>

#include "runtime/comm/tensor_buffer.h"

namespace allstep::detail {
namespace {

constexpr std::array<std::ptrdiff_t, 1> kOwnCopy{0};

class AllReduce final : public Exchange {
 public:
  AllReduce(Comm& group, Block gradients, Wire wire)
      : Exchange(group, std::move(gradients), /*sharded=*/false, std::move(wire)) {}

  bool restart(const std::vector<int>& carried, int source_rank) override {
    if (rank() == source_rank) {
      for (const int bucket : carried) divide(bucket);
    }
    forget_divisor();
    return rank() == source_rank;
  }

  void read(int parameter, const at::Tensor& whole) const override {
    whole.copy_(block().view(parameter));
    if (divisor().defined()) whole.div_(unrounded(divisor(), whole));
  }

  // The weights are updated where they are, so whatever has bound their address stays valid.
  void before_update(const Parameters& parameters, const std::vector<int>& updated,
                     const Call& /*call*/) override {
    for (const int index : updated) {
      const at::Tensor& parameter = parameters.tensor(index);
      const Shape& shape = layout().shape(index);
      if (parameter.strides() != shape.strides) {
        parameter.set_data(
            parameter.new_empty_strided(shape.sizes, shape.strides).copy_(parameter.detach()));
      }
      at::Tensor& flat = mutable_weight(index);
      if (flat.defined() && flat.const_data_ptr() == parameter.const_data_ptr()) continue;
      flat = at::for_blob(parameter.data_ptr(), {shape.count})
                 .options(parameter.options())
                 .target_device(parameter.device())
                 .make_tensor();
    }
  }

 private:
  WorkPtr reduce(const Buffer& bucket, const Call& call) override {
    return group().tensors().all_reduce(bucket, ReduceOp::Sum, call);
  }
};

}  // namespace

bool suits_simd(const Comm& group, const Layout& layout) {
  return group.host_computes() && std::ranges::all_of(layout.buckets(), [](const auto& bucket) {
           return bucket.type == at::kFloat || bucket.type == at::kDouble;
         });
}

std::shared_ptr<Exchange> Exchange::make(Comm& group, std::shared_ptr<const Layout> layout,
                                         bool sharded, std::optional<at::ScalarType> wire,
                                         const Call& call, const Parameters* to_place) {
  std::optional<WeightBlock> weights;
  if (sharded && to_place != nullptr) weights.emplace(group, layout, call).move_in(*to_place);
  Block gradients(group, std::move(layout), call);
  Wire narrow(group, gradients, wire);
  if (sharded) {
    return make_sharded_exchange(group, std::move(gradients), std::move(narrow), std::move(weights),
                                 call);
  }
  return std::make_shared<AllReduce>(group, std::move(gradients), std::move(narrow));
}

Exchange::Exchange(Comm& group, Block gradients, bool sharded, Wire wire)
    : group_(group),
      rank_(group.host().rank()),
      ranks_(group.host().size()),
      sharded_(sharded),
      block_(std::move(gradients)),
      wire_(std::move(wire)),
      kernels_(suits_simd(group, layout()) ? simd_kernels(layout().bytes())
                                           : aten_kernels(block_.device())) {
  for (const Layout::Bucket& bucket : layout().buckets()) {
    for (const int parameter : bucket.parameters) {
      for (auto* tensors : {&slices_, &own_slices_, &weights_}) {
        if (parameter >= std::ssize(*tensors)) tensors->resize(parameter + 1);
      }
      slices_[parameter] = block_.elements(parameter, slice(parameter));
      own_slices_[parameter] = block_.elements(parameter, layout().slice_of(parameter, rank_));
    }
  }
  if (const auto buckets = std::ssize(layout().buckets());
      buckets > 0 && !block_.device().is_cpu()) {
    finite_flags_.emplace(block_.bucket(buckets - 1), sharded_, rank_, ranks_);
  }
}

WorkPtr Exchange::send(int bucket, const Call& call) {
  const at::Tensor& whole = block_.bucket(bucket);
  if (!wire_.narrows(bucket)) return reduce(buffer(whole), call);
  const at::Tensor& copy = wire_.copy(bucket).copy_(whole);
  return wire_.sums_at_owners() ? wire_.sum(group_, bucket, /*gathers=*/!sharded_, call)
                                : reduce(buffer(copy), call);
}

void Exchange::arrive(int bucket) const {
  if (!wire_.narrows(bucket)) return;
  if (sharded_) wire_.join_sums();
  const at::Tensor target = sharded_ ? own_part(bucket) : block_.bucket(bucket);
  target.copy_(wire_.copy(bucket).narrow(0, sharded_ ? rank_ * target.numel() : 0, target.numel()));
}

Slice Exchange::slice(int parameter) const {
  return sharded_ ? layout().slice_of(parameter, rank_) : Slice{0, layout().shape(parameter).count};
}

Offsets Exchange::partials() const { return kOwnCopy; }
Offsets Exchange::weight_copies() const { return kOwnCopy; }

Buffer Exchange::buffer(const at::Tensor& bucket) const {
  return buffer_of(bucket, {group_.stream_sync().current_stream()});
}

at::Tensor Exchange::own_part(int bucket) const {
  const std::int64_t count = layout().buckets()[bucket].count / ranks_;
  return block_.bucket(bucket).narrow(0, rank_ * count, count);
}

// Even whole gradients are measured in slices: that shares the work, and all ranks get the same
// bits.
at::Tensor Exchange::norm(const std::vector<int>& present, const std::vector<at::Tensor>& others,
                          const Call& call) {
  std::vector<bool> has(own_slices_.size());
  for (const int parameter : present) has[parameter] = true;
  std::vector<at::Tensor> runs;
  for (int bucket = 0; bucket < std::ssize(layout().buckets()); ++bucket) {
    const std::vector<int>& parameters = layout().buckets()[bucket].parameters;
    if (std::ranges::all_of(parameters, [&](int parameter) { return has[parameter]; })) {
      runs.push_back(own_part(bucket));  // Its padding is zero.
      continue;
    }
    for (const int parameter : parameters) {
      if (has[parameter] && own_slices_[parameter].numel() > 0) {
        runs.push_back(own_slices_[parameter]);
      }
    }
  }
  at::Tensor norm = kernels_->measure(runs, partials());
  for (const at::Tensor& other : others) {
    const at::Tensor values = (other.is_sparse() ? other.coalesce()._values() : other).reshape(-1);
    const std::int64_t count = values.numel();
    const at::Tensor own = values.slice(0, count * rank_ / ranks_, count * (rank_ + 1) / ranks_);
    at::Tensor length =
        at::linalg_vector_norm(own, 2, std::nullopt, /*keepdim=*/false, at::kDouble);
    if (divisor_.defined()) length.mul_(divisor_);  // Only the buckets have yet to be divided.
    norm.add_(length.square_());
  }
  sum_unmarked(group_, norm, call);
  norm.sqrt_();
  return divisor_.defined() ? norm.div_(divisor_) : norm;
}

bool Exchange::can_defer_division() const {
  return std::ranges::all_of(layout().buckets(),
                             [&](const auto& bucket) { return kernels_->divides(bucket.type); });
}

void Exchange::divide_later(const at::Tensor& divisor) {
  divisor_ = divisor_.defined() ? divisor_.mul(divisor) : divisor;
}

void Exchange::divide(int bucket) const {
  if (!divisor_.defined()) return;
  const bool is_summed = partials().size() == 1;
  const at::Tensor gradient = sharded_ && is_summed ? own_part(bucket) : block_.bucket(bucket);
  gradient.div_(unrounded(divisor_, gradient));
}

void Exchange::divide() {
  for (int bucket = 0; bucket < std::ssize(layout().buckets()); ++bucket) divide(bucket);
  forget_divisor();
}

void Exchange::after_update(const Parameters& parameters, const std::vector<int>& updated,
                            const Call& /*call*/) {
  for (const int index : updated) parameters.tensor(index).unsafeGetTensorImpl()->bump_version();
  if (kernels_->stores_quotient()) forget_divisor();
}

}  // namespace allstep::detail
