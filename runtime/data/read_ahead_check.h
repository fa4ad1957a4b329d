#pragma once

#include <cstdint>

namespace allstep::detail {

/// Finds out, within the first steps, whether something between an iterator and the loop holds
/// batches back. The cursor would then be ahead of the training, by a lead that cannot be counted.
///
/// A prefetcher gives itself away by drawing more batches for an epoch's first step than for the
/// next. A loop that passes over its very first batches looks the same.
class ReadAheadCheck {
 public:
  /// Checkpoints store these numbers.
  enum class Verdict : std::uint8_t { Open = 0, InStep = 1, Ahead = 2 };

  /// What an iterator did for one step.
  struct Draw {
    std::int64_t batches = 0;
    std::int64_t micro_batches = 0;  ///< Of the step, on this rank.
    bool is_first = false;           ///< No earlier step was fed by this iterator.
    bool exhausted = false;
    bool on_other_thread = false;
  };

  explicit ReadAheadCheck(Verdict verdict = Verdict::Open) : verdict_(verdict) {}

  Verdict verdict() const { return verdict_; }
  void observe(const Draw& draw);

 private:
  bool shows_a_lead(const Draw& draw) const;
  bool rules_out_a_lead(const Draw& draw) const;

  Verdict verdict_;
  Draw first_;
  int observed_ = 0;
  bool first_was_repeated_ = false;  ///< A later step drew as many batches as the first.
};

}  // namespace allstep::detail
