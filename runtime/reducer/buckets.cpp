#include "runtime/reducer/buckets.h"

#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "runtime/comm/tensor_buffer.h"

namespace allstep::detail {

Buckets::Buckets(Comm& group, Exchange& exchange, const Parameters& parameters, Check check,
                 Call call)
    : group_(group),
      exchange_(exchange),
      on_device_(!exchange.block().device().is_cpu()),
      check_finite_(check != Check::None),
      // Each rank adds a bucket and maybe a spill, and the sums are rounded.
      headroom_(check == Check::FiniteSum ? 2 * group.host().size() + 1 : 1),
      call_(std::move(call)),
      buckets_(exchange.layout().buckets().size()),
      uses_(parameters.count(), Unused),
      contents_(parameters.count(), Content::Stale),
      is_dense_(parameters.count()),
      spills_(parameters, exchange.block().device()) {
  join_streams();
}

c10::Stream Buckets::current_stream() const {
  const at::Device device = exchange_.block().device();
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void Buckets::join_streams() {
  if (!on_device_) return;
  const c10::Stream current = current_stream();
  for (const c10::Stream other : streams_) {
    if (other == current) continue;
    c10::Event reached(other.device_type());
    reached.record(other);
    reached.block(current);
  }
  if (std::ranges::count(streams_, current) == 0) streams_.push_back(current);
}

void Buckets::keep(int parameter, bool in_place) {
  is_dense_[parameter] = true;
  const bool has_bucket = exchange_.layout().has(parameter);
  uses_[parameter] = std::max<std::uint8_t>(uses_[parameter], has_bucket ? Used : Spilled);
  if (!has_bucket) spills_.keep_dense(parameter);
  if (in_place) contents_[parameter] = Content::Written;
}

void Buckets::store(int parameter, const Transfer& transfer, const Factor& scale) {
  join_streams();
  const Kernels::Check check = exchange_.kernels().store({&transfer, 1}, scale);
  if (check == Kernels::Check::NotFinite && check_finite_ && first_not_finite_ < 0) {
    first_not_finite_ = parameter;
  }
}

void Buckets::add(int parameter, const at::Tensor& gradient, const Factor& scale) {
  keep(parameter, /*in_place=*/false);
  const int index = exchange_.layout().bucket_of(parameter);
  if (!exchange_.layout().has(parameter) || index < sent_) {
    uses_[parameter] = Spilled;
    join_streams();
    return spills_.add_dense(parameter, gradient, scale);
  }
  const at::Tensor& view = exchange_.block().view(parameter);
  if (scale.on_host != pending_scale_.on_host ||
      !scale.on_device.is_same(pending_scale_.on_device)) {
    write_all();
    pending_scale_ = scale;
  }
  if (contents_[parameter] == Content::Pending) write(index);
  Transfer transfer{gradient, view, contents_[parameter] == Content::Written};
  if (!exchange_.kernels().prefers_batches() || !same_memory_order(view, gradient)) {
    contents_[parameter] = Content::Written;
    return store(parameter, transfer, scale);
  }
  contents_[parameter] = Content::Pending;
  buckets_[index].pending.push_back(std::move(transfer));
  if (!on_device_) return;
  const c10::Stream stream = current_stream();
  buckets_[index].pending_on.push_back(stream);
  if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
}

void Buckets::add_sparse(int parameter, const at::Tensor& gradient, const Factor& scale) {
  uses_[parameter] = Spilled;
  join_streams();
  spills_.add_sparse(parameter, gradient, scale);
}

void Buckets::write(int index) {
  Bucket& bucket = buckets_[index];
  if (bucket.pending.empty()) return;
  join_streams();
  exchange_.kernels().store(bucket.pending, pending_scale_);
  for (std::size_t place = 0; place < bucket.pending_on.size(); ++place) {
    if (const c10::Stream current = current_stream(); bucket.pending_on[place] != current) {
      c10::impl::VirtualGuardImpl(current.device_type())
          .recordDataPtrOnStream(bucket.pending[place].gradient.storage().data_ptr(), current);
    }
  }
  bucket.pending.clear();
  bucket.pending_on.clear();
  for (const int parameter : exchange_.layout().buckets()[index].parameters) {
    if (contents_[parameter] == Content::Pending) contents_[parameter] = Content::Written;
  }
}

void Buckets::write_all() {
  for (int index = sent_; index < count(); ++index) write(index);
}

void Buckets::note_magnitude(const at::Tensor& magnitude) {
  if (headroom_ > 1 && magnitude.scalar_type() == at::kHalf) magnitude.mul_(headroom_);
  magnitudes_.push_back(magnitude);
}

void Buckets::check_spills() {
  for (const auto& [parameter, values] : spills_.finish()) {
    if (!check_finite_ || values.numel() == 0) continue;
    // On CPUs this is many times faster than the norm, which a device takes without a copy.
    note_magnitude(on_device_ ? at::linalg_vector_norm(values, INFINITY) : values.abs().amax());
    if (!on_device_ && first_not_finite_ < 0 && !std::isfinite(magnitudes_.back().item<double>())) {
      first_not_finite_ = parameter;
    }
  }
}

void Buckets::send_next() {
  const int index = sent_;
  RECORD_USER_SCOPE(concat("allstep::bucket ", index));
  write(index);
  join_streams();
  std::vector<at::Tensor> stale;
  for (const int parameter : exchange_.layout().buckets()[index].parameters) {
    if (contents_[parameter] == Content::Stale) stale.push_back(exchange_.block().view(parameter));
  }
  if (!stale.empty()) at::_foreach_zero_(stale);
  if (check_finite_ && exchange_.kernels().prefers_batches()) {
    note_magnitude(at::linalg_vector_norm(exchange_.block().bucket(index), INFINITY));
  }
  if (++sent_ == count() && check_finite_ && on_device_)
    exchange_.finite_flags()->write(magnitudes_);
  buckets_[index].sent = Timeline::Clock::now();
  buckets_[index].work = exchange_.send(index, call_);
}

void Buckets::join() {
  join_streams();
  check_spills();
  for (int index = 0; index < count(); ++index) {
    const WorkPtr work = std::move(buckets_[index].work);
    if (!work) continue;
    group_.join(work);
    exchange_.arrive(index);
    group_.profiler.timeline.add("bucket", buckets_[index].sent, index);
  }
}

bool Buckets::are_finite_on_host() const {
  return first_not_finite_ < 0 &&
         (magnitudes_.empty() || std::isfinite(at::stack(magnitudes_).max().item<double>()));
}

at::Tensor Buckets::read_finite_flags(std::span<const std::uint8_t> agreed_uses) const {
  const int ranks = group_.host().size();
  const auto zeros = [&] {
    return at::zeros({ranks}, at::dtype(at::kFloat).device(exchange_.block().device()));
  };
  at::Tensor flags = count() > 0 ? exchange_.finite_flags()->read() : zeros();
  if (std::ranges::count(agreed_uses, Spilled) == 0) return flags;
  // Spills are measured after the last bucket has left.
  const at::Tensor carrier = zeros();
  const FiniteFlags again(carrier, /*scattered=*/false, group_.host().rank(), ranks);
  if (!magnitudes_.empty()) again.write(magnitudes_);
  sum_unmarked(group_, carrier, call_.as("finite gradients"));
  return again.read();
}

std::map<int, at::Tensor> Buckets::add_spills(const Group& group,
                                              std::span<const std::uint8_t> agreed_uses) {
  std::vector<int> spilled;
  for (int parameter = 0; parameter < std::ssize(agreed_uses); ++parameter) {
    if (agreed_uses[parameter] == Spilled) spilled.push_back(parameter);
  }
  if (spilled.empty()) return {};
  const std::vector<Spills::Sum> sums = spills_.all_reduce(group, spilled, is_dense_, call_);

  std::map<int, at::Tensor> standalone;
  // Where the update sums the ranks' buckets, only one of them may take a sum.
  const bool adds = exchange_.partials().size() == 1 || group.rank() == 0;
  for (std::size_t place = 0; place < spilled.size(); ++place) {
    const int parameter = spilled[place];
    const auto& [dense, sparse, is_dense] = sums[place];
    if (!is_dense) {
      standalone[parameter] = sparse;
    } else if (!exchange_.layout().has(parameter)) {
      standalone[parameter] = sparse.defined() ? dense.add_(sparse) : dense;
    } else {
      for (const at::Tensor& sum : {dense, sparse}) {
        if (adds && sum.defined()) exchange_.block().view(parameter).add_(sum);
      }
    }
  }
  if (standalone.size() < spilled.size() && exchange_.sharded() && exchange_.is_readable()) {
    group.barrier(call_);  // Peers read these buckets next.
  }
  return standalone;
}

}  // namespace allstep::detail
