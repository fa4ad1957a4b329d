#pragma once

#include <allstep/sampler.h>

#include <algorithm>
#include <cstdint>
#include <thread>

namespace allstep::detail {

/// How a data set is cut into global batches.
struct Batching {
  std::int64_t size = 0;
  SamplerOptions options;
  std::int64_t steps = 0;  ///< Batches in an epoch.

  /// How many samples the first `batches` of an epoch have.
  std::int64_t samples_in(std::int64_t batches) const {
    return batches == steps && !options.drop_last ? size
                                                  : std::min(batches * options.batch_size, size);
  }
};

/// One reading of an epoch, which may be training, evaluation or just a look.
struct Pass {
  enum class Kind : std::uint8_t {
    Listed,     ///< Handed out whole.
    Requested,  ///< Batch by batch, to a loader that may be ahead of the loop.
    Delivered,  ///< Batch by batch, and counted as they leave the loader.
  };

  bool running() const { return open && !ended; }
  /// Whether it was dropped before its end.
  bool abandoned() const { return !open && !ended; }
  bool on_this_thread() const { return thread == std::this_thread::get_id(); }

  Kind kind = Kind::Listed;
  std::int64_t epoch = 0;
  std::int64_t first = 0;  ///< The batches that it leaves out.
  std::int64_t length = 0;
  std::int64_t taken = 0;
  std::thread::id thread;
  bool open = true;
  bool ended = false;
  bool without_grad = false;

  bool fresh = false;      ///< It has given a batch since the last step.
  bool unchecked = false;  ///< It has given one since the ranks last compared their samplers.
  bool counted = false;    ///< Later passes are of later epochs.
  std::int64_t generation = 0;
  std::int64_t first_taken_at = INT64_MAX;  ///< On the clock of its SamplerProgress.
};

/// What a step tells about the batches that it used.
struct StepRecord {
  int replica = 0;
  std::int64_t micro_batches = 0;
  double weight = 0;  ///< Of the first term, over all ranks.
};

}  // namespace allstep::detail
