#pragma once

#include <c10/core/Stream.h>

#include <optional>
#include <vector>

#include "runtime/reducer/block.h"

namespace allstep::detail {

/// The buckets' copies in a narrower type, in which they travel.
class Wire {
 public:
  Wire() = default;
  /// Without a `type`, or in a group of one, it has no copies.
  Wire(const Comm& group, const Block& gradients, std::optional<at::ScalarType> type);

  bool empty() const { return copies_.empty(); }
  /// Whether a bucket is wider than the wire's type, and so has a copy.
  bool narrows(int bucket) const { return !empty() && copies_[bucket].defined(); }
  const at::Tensor& copy(int bucket) const { return copies_[bucket]; }

  /// Whether the copies must go through sum(). NCCL's own sums round to bfloat16 at each rank that
  /// they pass, so their error grows with the group.
  bool sums_at_owners() const { return side_stream_.has_value(); }
  /// Collective. Each rank gets every rank's addend for its part of a copy, adds them in float32,
  /// and rounds once. With `gathers`, all ranks then get all parts. An all-reduce sends as much.
  WorkPtr sum(Comm& group, int bucket, bool gathers, const Call& call) const;
  /// Makes the current stream wait for the additions that sum() has queued.
  void join_sums() const;

 private:
  std::vector<at::Tensor> copies_;
  at::Tensor addends_;                      ///< As long as the longest copy.
  std::optional<c10::Stream> side_stream_;  ///< Waits for addends, while backward goes on.
};

}  // namespace allstep::detail
