#include "runtime/reducer/wire.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <numeric>

#include "common/text.h"
#include "runtime/comm/tensor_buffer.h"

namespace allstep::detail {

Wire::Wire(const Comm& group, const Block& gradients, std::optional<at::ScalarType> type) {
  if (!type) return;
  if (type != at::kBFloat16 && type != at::kFloat) {
    throw Error(
        concat("wire must be bfloat16 or float32, which have the range that gradients need, not ",
               c10::getDtypeNames(*type).first));
  }
  std::vector<std::int64_t> counts;
  for (const Layout::Bucket& bucket : gradients.layout().buckets()) {
    counts.push_back(c10::elementSize(bucket.type) > c10::elementSize(*type) ? bucket.count : 0);
  }
  const std::int64_t all = std::reduce(counts.begin(), counts.end());
  if (all == 0 || group.host().size() == 1) return;

  const at::Device device = gradients.device();
  const bool at_owners = !device.is_cpu() && type == at::kBFloat16;
  counts.push_back(at_owners ? std::ranges::max(counts) : 0);
  // In one block, a collective that holds a copy also holds the addends.
  const at::Tensor memory = at::empty({all + counts.back()}, at::dtype(*type).device(device));
  for (const at::Tensor& copy : memory.split_with_sizes(counts)) {
    copies_.push_back(copy.numel() > 0 ? copy : at::Tensor());
  }
  addends_ = copies_.back();
  copies_.pop_back();
  if (!at_owners) return;
  const c10::impl::VirtualGuardImpl streams(device.type());
  side_stream_ = streams.getStreamFromGlobalPool(device, /*isHighPriority=*/true);
  streams.recordDataPtrOnStream(memory.storage().data_ptr(), *side_stream_);
}

WorkPtr Wire::sum(Comm& group, int bucket, bool gathers, const Call& call) const {
  const at::Tensor& copy = copies_[bucket];
  const Stream copier = group.stream_sync().current_stream();
  const c10::StreamGuard guard(side_stream_.value());
  const Stream adder = group.stream_sync().current_stream();

  // The addends of the bucket before this one must have been read.
  Buffer parts = buffer_of(copy, {copier, adder});
  parts.own_part = addends_.data_ptr();
  WorkPtr scattered = group.tensors().all_to_all(std::move(parts), call);
  scattered->order_before(adder);

  const int ranks = group.host().size();
  at::Tensor own = copy.view({ranks, -1})[group.host().rank()];
  // ATen adds bfloat16 in float32.
  at::sum_out(own, addends_.narrow(0, 0, copy.numel()).view({ranks, -1}), 0);
  return gathers ? group.tensors().all_gather(buffer_of(copy, {adder}), call) : scattered;
}

void Wire::join_sums() const {
  if (!side_stream_) return;
  const at::Device device = side_stream_->device();
  c10::Event added(device.type());
  added.record(*side_stream_);
  added.block(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

}  // namespace allstep::detail
