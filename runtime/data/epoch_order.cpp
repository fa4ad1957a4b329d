#include "runtime/data/epoch_order.h"

#include <ATen/ops/randperm.h>

#include <algorithm>
#include <array>
#include <new>
#include <numeric>

#include "common/prefetch.h"
#include "runtime/base/generators.h"

namespace allstep::detail {
namespace {

/// From this size on, randperm() uses a method in which the last draw can change the first place.
constexpr std::int64_t kShuffledWholeFrom = UINT32_MAX / 20;
/// Swaps whose cache misses overlap.
constexpr std::int64_t kSwapsAtOnce = 32;

}  // namespace

EpochOrder::EpochOrder(const Batching& batching, std::uint64_t seed, std::int64_t epoch)
    : size_(batching.size), epoch_(epoch), engine_(seed + epoch) {
  if (!batching.options.shuffle || size_ == 0) return;
  if (size_ >= kShuffledWholeFrom) {
    whole_ = at::randperm(size_, make_cpu_generator(engine_.seed()),
                          size_ <= INT32_MAX ? at::kInt : at::kLong);
    return;
  }
  places_.reset(static_cast<std::uint32_t*>(std::calloc(size_, sizeof(std::uint32_t))));
  if (!places_) throw std::bad_alloc();
}

void EpochOrder::shuffle_up_to(std::int64_t end) {
  std::array<std::uint32_t, kSwapsAtOnce> partners{};
  while (shuffled_ < end) {
    const auto first = static_cast<std::uint32_t>(shuffled_);
    const auto count = static_cast<std::uint32_t>(std::min(kSwapsAtOnce, end - shuffled_));
    for (std::uint32_t swap = 0; swap < count; ++swap) {
      const std::uint32_t place = first + swap;
      partners[swap] = place + engine_() % static_cast<std::uint32_t>(size_ - place);
      prefetch_to_write(places_.get() + partners[swap]);
    }
    for (std::uint32_t swap = 0; swap < count; ++swap) {
      const std::uint32_t displaced = sample_at(first + swap);
      put(first + swap, sample_at(partners[swap]));
      put(partners[swap], displaced);
    }
    shuffled_ += count;
  }
}

std::vector<std::int64_t> EpochOrder::samples(std::int64_t begin, std::int64_t end) {
  std::vector<std::int64_t> result(end - begin);
  std::iota(result.begin(), result.end(), begin);
  if (places_) {
    const std::lock_guard lock(mutex_);
    shuffle_up_to(end);
    for (std::int64_t& place : result) place = sample_at(place);
  } else if (whole_.defined()) {
    const at::Tensor part = whole_.slice(0, begin, end).to(at::kLong);
    std::copy_n(part.const_data_ptr<std::int64_t>(), result.size(), result.begin());
  }
  return result;
}

}  // namespace allstep::detail
