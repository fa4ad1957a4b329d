#pragma once

#include <allstep/sampler.h>

#include <atomic>
#include <compare>
#include <cstdint>
#include <vector>

namespace allstep::detail {

/// Consecutive samples of a batch or a share.
struct SampleRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
  auto operator<=>(const SampleRange&) const = default;
};

/// Cuts samples into micro-batches, as a sampler's or loader's micro_batch_size says. Any thread
/// may call it.
class MicroBatcher {
 public:
  /// A last micro-batch of a fixed size joins the one before it if it has fewer than `least`.
  explicit MicroBatcher(std::int64_t micro_batch_size = 0, std::int64_t least = 1);

  std::int64_t micro_batch_size() const { return size_; }
  std::int64_t least() const { return least_; }
  bool is_fixed() const { return size_ > 0; }
  bool is_automatic() const { return size_ == kAutoMicroBatchSize; }

  /// A share that is made of a global batch's fixed micro-batches is cut into just those.
  std::vector<SampleRange> cut(SampleRange samples) const;

  /// The most samples that an automatic micro-batch may have on this rank.
  std::int64_t limit() const { return limit_; }
  void set_limit(std::int64_t limit) { limit_ = limit; }
  /// Hears that so many samples do not fit into memory.
  void halve(std::int64_t samples) { limit_ = (samples + 1) / 2; }

  /// Warns on rank 0 if a batch has fewer fixed micro-batches than the group has ranks.
  void warn_of_idle_ranks(const Group& group, std::int64_t batch_size) const;

 private:
  const std::int64_t size_;
  const std::int64_t least_;
  std::atomic<std::int64_t> limit_ = INT64_MAX;
};

/// `count` ranges whose sizes differ by one at most.
std::vector<SampleRange> cut_evenly(SampleRange samples, std::int64_t count);

}  // namespace allstep::detail
