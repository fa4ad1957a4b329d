#include "runtime/reducer/reducer.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "runtime/group/tensor_buffer.h"

namespace allstep::detail {
namespace {

/// Whether both tensors have their elements in the same order in memory. `dense` has no gaps.
bool same_memory_order(const at::Tensor& dense, const at::Tensor& other) {
  if (other.layout() != at::kStrided || other.scalar_type() != dense.scalar_type() ||
      other.is_neg() || other._is_zerotensor() || other.key_set().has(c10::DispatchKey::Python)) {
    return false;
  }
  for (std::int64_t dim = 0; dim < dense.dim(); ++dim) {
    if (dense.size(dim) > 1 && dense.stride(dim) != other.stride(dim)) return false;
  }
  return true;
}

}  // namespace

Reducer::Reducer(GroupState& group, Gradients& gradients)
    : group_(group), gradients_(gradients), hooks_(gradients.count()) {}

bool Reducer::needs_layout() const {
  for (int index = 0; index < gradients_.count(); ++index) {
    if (!gradients_.layout().has(index) && gradients_.parameter(index).requires_grad()) return true;
  }
  return false;
}

void Reducer::open(Settings settings) {
  settings_ = std::move(settings);
  buckets_.assign(gradients_.layout().buckets().size(), {});
  launched_ = clock_ = 0;
  uses_.assign(gradients_.count(), Unused);
  arrivals_.assign(gradients_.count(), 0);
  spills_.clear();
  non_finite_name_.clear();
  largest_.reset();

  for (int index = 0; index < gradients_.count(); ++index) {
    if (!gradients_.layout().has(index)) continue;
    const at::Tensor earlier = std::move(gradients_.parameter(index).mutable_grad());
    if (!earlier.defined()) continue;
    if (earlier.is_same(gradients_.view(index))) {
      uses_[index] = Used;
      note_stream(buckets_[gradients_.layout().bucket_of(index)]);
    } else {
      store(index, earlier.detach(), 1);
    }
  }
}

void Reducer::collect(const std::function<void()>& backward, bool launch) {
  if (needs_layout()) {
    throw Error(concat("at ", settings_.call.place(),
                       ", a parameter was unfrozen within a step: do so before begin_step()"));
  }
  awaited_.assign(gradients_.count(), 0);
  for (int index = 0; index < gradients_.count(); ++index) {
    const at::Tensor& parameter = gradients_.parameter(index);
    if (!parameter.requires_grad()) continue;
    if (!hooks_[index]) {
      hooks_[index] = std::make_unique<GradientHook>(parameter, [this, index](const auto& value) {
        const std::lock_guard lock(mutex_);
        if (collecting_) receive(index, value);
        return collecting_;
      });
    }
    if (launch) {
      awaited_[index] = 1;
      ++buckets_[gradients_.layout().bucket_of(index)].awaited;
    }
  }
  const auto set_collecting = [&](bool collecting) {
    const std::lock_guard lock(mutex_);
    collecting_ = collecting;
    // Addends stay where they are, so nothing is gained by closing their buckets early.
    launching_ = launch && gradients_.form_after_step() != Gradients::Form::Addend;
  };
  set_collecting(true);
  const auto stop = c10::make_scope_exit([&] { set_collecting(false); });
  backward();
}

void Reducer::receive(int index, const at::Tensor& gradient) {
  const int bucket = gradients_.layout().bucket_of(index);
  arrivals_[index] = ++clock_;
  if (gradient.defined()) {
    const at::NoGradGuard no_grad;
    bucket < launched_ ? spill(index, gradient) : store(index, gradient, settings_.scale);
  }
  if (std::exchange(awaited_[index], 0) != 0) --buckets_[bucket].awaited;
  while (launching_ && launched_ < std::ssize(buckets_) && buckets_[launched_].awaited == 0) {
    launch_next();
  }
}

void Reducer::store(int index, const at::Tensor& gradient, double scale) {
  const at::Tensor& view = gradients_.view(index);
  Bucket& bucket = buckets_[gradients_.layout().bucket_of(index)];
  const bool add = std::exchange(uses_[index], Used) != Unused;
  const auto precision = precision_of(view.scalar_type());
  if (precision && group_.host_computes() && same_memory_order(view, gradient)) {
    const Write write = add ? Write::Add : replacing(gradients_.layout().bytes());
    const bool finite = store_scaled(*precision, gradient.const_data_ptr(), scale, write,
                                     view.mutable_data_ptr(), view.numel());
    if (!finite && settings_.check_finite && non_finite_name_.empty()) {
      non_finite_name_ = gradients_.name(index);
    }
    return;
  }
  if (add || gradient.layout() != at::kStrided) {
    (add ? view : view.zero_()).add_(gradient, scale);
  } else {
    view.copy_(gradient);
    if (scale != 1) view.mul_(scale);
  }
  bucket.checked = false;
  note_stream(bucket);
}

void Reducer::spill(int index, const at::Tensor& gradient) {
  at::Tensor& sum = spills_[index];
  if (!sum.defined()) sum = at::zeros_like(gradients_.view(index));
  sum.add_(gradient, settings_.scale);
  uses_[index] = Spilled;
  check_on_device(sum);
}

void Reducer::note_stream(Bucket& bucket) const {
  const Stream stream = group_.ordering().current_stream();
  if (std::ranges::find(bucket.producers, stream) == bucket.producers.end()) {
    bucket.producers.push_back(stream);
  }
}

void Reducer::check_on_device(const at::Tensor& values) {
  if (!settings_.check_finite || values.numel() == 0) return;
  const at::Tensor largest = at::linalg_vector_norm(values, INFINITY).to(at::kDouble);
  largest_ = largest_.defined() ? largest_.maximum(largest) : largest;
}

void Reducer::launch_next() {
  const int index = launched_++;
  Bucket& bucket = buckets_[index];
  for (const int parameter : gradients_.layout().buckets()[index].parameters) {
    if (uses_[parameter] == Unused) gradients_.view(parameter).zero_();
  }
  const at::Tensor& memory = gradients_.block().bucket(index);
  if (!bucket.checked) check_on_device(memory);
  const Gradients::Form form = gradients_.form_after_step();
  if (form == Gradients::Form::Addend) return;

  note_stream(bucket);
  Buffer buffer = buffer_of(memory, bucket.producers);
  bucket.launched = Timeline::Clock::now();
  bucket.work =
      form == Gradients::Form::Whole
          ? group_.tensors().all_reduce(std::move(buffer), ReduceOp::Sum, settings_.call)
          : group_.tensors().reduce_scatter(std::move(buffer), ReduceOp::Sum, settings_.call);
}

void Reducer::flush() {
  while (launched_ < std::ssize(buckets_)) launch_next();
}

std::vector<int> Reducer::arrival_order() const {
  std::vector<int> order;
  for (int index = 0; index < gradients_.count(); ++index) {
    if (arrivals_[index] > 0) order.push_back(index);
  }
  std::ranges::sort(order, {}, [&](int index) { return arrivals_[index]; });
  return order;
}

bool Reducer::finite() const {
  return non_finite_name_.empty() &&
         (!largest_.defined() || std::isfinite(largest_.item<double>()));
}

void Reducer::join() {
  for (int index = 0; index < std::ssize(buckets_); ++index) {
    const WorkPtr work = std::move(buckets_[index].work);
    if (!work) continue;
    group_.join(work);
    group_.timeline.add("bucket", buckets_[index].launched, index);
  }
}

void Reducer::add_spills(const Group& group, const std::vector<std::uint8_t>& agreed_uses) {
  for (int index = 0; index < gradients_.count(); ++index) {
    if (agreed_uses[index] != Spilled) continue;
    const at::Tensor& view = gradients_.view(index);
    const at::Tensor sum = spills_.contains(index) ? spills_[index] : at::zeros_like(view);
    group.all_reduce(sum, ReduceOp::Sum, settings_.call);
    view.add_(sum);
  }
  spills_.clear();
}

}  // namespace allstep::detail
