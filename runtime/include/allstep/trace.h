#pragma once

#include <allstep/group.h>

#include <chrono>
#include <filesystem>
#include <memory>

namespace at {
struct RecordFunction;
}

namespace allstep {

/// Collective. From now on each rank records up to a million spans: backward, every bucket, the
/// optimizer, and the caller's own.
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

}  // namespace allstep
