#pragma once

#include <allstep/group.h>

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>

namespace at {
struct RecordFunction;
}

namespace allstep {

namespace detail {
class WaitMeter;
}

/// Collective. From now on each rank records up to a million spans: loading, backward, every
/// bucket, the optimizer, waits for other ranks, and the caller's own.
void start_trace(const Group& group, const Call& call = {});

/// Collective. Rank 0 writes the spans of all ranks as one Chrome trace, and recording stops.
void write_trace(const Group& group, const std::filesystem::path& file, const Call& call = {});

/// Marks its own lifetime in the trace, if one is being recorded, and as "allstep::NAME" in
/// PyTorch's profiler and its NVTX ranges. Any thread may make one.
class Span {
 public:
  /// `name` is not copied: pass a literal.
  Span(const Group& group, const char* name);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span();

 private:
  detail::Comm& group_;
  const char* name_;
  std::chrono::steady_clock::time_point begin_;
  std::unique_ptr<at::RecordFunction> profiled_;
};

/// Measures, from its construction on, how long a loop waits for its data and for other ranks.
class LoopTimer {
 public:
  explicit LoopTimer(Group group);
  LoopTimer(const LoopTimer&) = delete;
  LoopTimer& operator=(const LoopTimer&) = delete;
  ~LoopTimer();

  /// Leaves out the time until resume(), such as an evaluation.
  void pause();
  void resume();

  /// Collective. A few lines, the same on all ranks: the times so far, which rank the others have
  /// waited for, and what would help. It waits for the device.
  std::string summary(const Call& call = {});

 private:
  std::unique_ptr<detail::WaitMeter> meter_;
};

}  // namespace allstep
