#pragma once

#include <ATen/core/MT19937RNGEngine.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/data/batching.h"

namespace allstep::detail {

/// The samples of one epoch in the order of torch's randperm(), shuffled only as far as they have
/// been asked for, in 4 bytes each. Any thread may call it.
class EpochOrder {
 public:
  EpochOrder(const Batching& batching, std::uint64_t seed, std::int64_t epoch);

  std::int64_t epoch() const { return epoch_; }
  /// The samples at the places from `begin` up to `end`.
  std::vector<std::int64_t> samples(std::int64_t begin, std::int64_t end);

 private:
  struct Free {
    void operator()(std::uint32_t* memory) const { std::free(memory); }
  };

  void shuffle_up_to(std::int64_t end);
  /// A place holds its sample xor its own number, so that untouched memory is the order 0, 1, ...
  std::uint32_t sample_at(std::uint32_t place) const { return places_.get()[place] ^ place; }
  void put(std::uint32_t place, std::uint32_t sample) { places_.get()[place] = sample ^ place; }

  const std::int64_t size_;
  const std::int64_t epoch_;
  std::mutex mutex_;
  at::mt19937 engine_;
  std::unique_ptr<std::uint32_t, Free> places_;
  std::int64_t shuffled_ = 0;
  at::Tensor whole_;  ///< In place of `places_`, for an order that cannot be begun lazily.
};

}  // namespace allstep::detail
