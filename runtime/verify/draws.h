#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "runtime/verify/split.h"

namespace allstep::detail {

/// For each operator and number of dimensions, the rows of a step's draws that had a row for each
/// sample of a global batch.
using DrawLog = std::map<std::string, std::deque<std::int64_t>>;

/// Takes the place of a rank's own random stream, so that a sample gets the same noise on any rank.
///
/// In a draw with a row for each sample, a number follows from the sample's position in the global
/// batch. In any other draw, such as a micro-batch's, all rows are equal.
class Draws {
 public:
  using Doubt = std::function<void(const std::string& operation)>;

  /// `doubt` hears of draws that may not have been the reference's.
  explicit Draws(Doubt doubt);

  /// The default generators have started on a stream. If it is this rank's own, they show `seed`.
  void notice_stream(std::optional<std::uint64_t> seed) { own_seed_ = seed.value_or(kNoSeed); }
  void notice_batch(std::int64_t samples, const Split& split);
  /// While it is on, this thread draws for a collate function, whose seed is the rank's own.
  static void set_collating(bool on);

  /// Gives the reference's draws for the step that begins.
  void expect(const DrawLog& reference);
  /// Returns the step's draws, if this is the reference.
  DrawLog end_step();

  /// Whether the default generators' numbers would depend on the rank. Otherwise they are the same
  /// in all runs already: before training, or after a seed such as a sample's.
  bool depend_on_rank() const;
  /// Numbers between 0 and 1 in float64, which broadcast to `sizes`. Undefined where the program
  /// does not let allstep split its batches, since it may then be drawing the samples themselves.
  at::Tensor uniform(const std::string& operation, at::IntArrayRef sizes);
  void doubt(const std::string& operation) const { doubt_(operation); }

 private:
  static constexpr std::uint64_t kNoSeed = UINT64_MAX;

  std::optional<std::vector<std::int64_t>> positions_of(const std::string& key, std::int64_t rows);

  const Doubt doubt_;
  const int process_;
  std::atomic<std::uint64_t> own_seed_ = kNoSeed;

  std::mutex mutex_;
  Split split_;
  std::set<std::int64_t> batch_sizes_;
  std::set<std::int64_t> share_sizes_;
  bool is_reference_ = true;
  DrawLog log_;
  std::uint64_t step_ = 0;
  std::uint64_t drawn_ = 0;  ///< In this step, with a row for each sample.
};

/// Has LibTorch's random operators ask `draws`, until the process ends.
void intercept_draws(Draws& draws);

}  // namespace allstep::detail
