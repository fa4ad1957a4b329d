#include "runtime/checkpoint/pinned_copies.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <bit>

namespace allstep::detail {
namespace {

std::size_t aligned_bytes(const at::Tensor* tensor) { return (tensor->nbytes() / 64 + 1) * 64; }

}  // namespace

void PinnedCopies::take(std::vector<at::Tensor*> tensors) {
  if (tensors.empty()) return;
  const c10::InferenceMode ordinary(false);  // Later saves may not be in inference mode.
  const at::Device device = tensors[0]->device();
  std::ranges::stable_sort(tensors, std::greater(), aligned_bytes);
  std::size_t left = 0;
  for (const at::Tensor* tensor : tensors) left += aligned_bytes(tensor);

  std::size_t block = 0;
  for (; !tensors.empty(); ++block) {
    const std::size_t size =
        std::max(std::bit_floor(left), std::bit_ceil(aligned_bytes(tensors[0])));
    if (block == blocks_.size() || blocks_[block].nbytes() != size) {
      blocks_.resize(block);
      blocks_.push_back(
          at::empty({static_cast<std::int64_t>(size)}, at::dtype(at::kByte).pinned_memory(true)));
    }
    std::size_t used = 0;
    std::erase_if(tensors, [&](at::Tensor* tensor) {
      if (used + aligned_bytes(tensor) > size) return false;
      const at::Tensor place = blocks_[block].narrow(0, used, tensor->nbytes());
      used += aligned_bytes(tensor);
      *tensor = place.view(tensor->scalar_type())
                    .view(tensor->sizes())
                    .copy_(*tensor, /*non_blocking=*/true);
      return true;
    });
    left -= used;
  }
  blocks_.resize(block);
  const c10::impl::VirtualGuardImpl streams(device.type());
  streams.synchronizeStream(streams.getStream(device));
}

}  // namespace allstep::detail
