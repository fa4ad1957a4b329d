#pragma once

#include <ATen/record_function.h>
#include <allstep/group.h>

#include <exception>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/data/micro_batcher.h"

// What micro-batches of an automatic size need: to know a failed allocation, and to answer it.
namespace allstep::detail {

/// A rank has run out of memory, and smaller micro-batches are no remedy.
class TooLargeForMemory : public Error {
 public:
  using Error::Error;
};

/// A failed allocation may come from another rank or from Python, and so only as text.
bool tells_of_failed_allocation(std::string_view message);
/// The error's message, if it is that of a failed allocation.
std::optional<std::string> failed_allocation(const std::exception_ptr& error);

/// One rank's answers to the allocations that fail while it works on one share. The batcher keeps
/// a smaller size only if the work then succeeds.
class MemoryRetries {
 public:
  MemoryRetries(const Group& group, MicroBatcher& batcher, const Call& call);
  MemoryRetries(const MemoryRetries&) = delete;
  MemoryRetries& operator=(const MemoryRetries&) = delete;
  ~MemoryRetries() { batcher_.set_limit(limit_); }

  bool has_run_out() const { return failed_.has_value(); }
  /// Halves the micro-batches. Throws if the one that has `failed` is a single sample, and has
  /// failed before.
  void shrink(SampleRange failed, const std::string& message);
  /// Keeps the size, and says so if it is new.
  void succeed();
  /// The start of a message, which names the rank and the place.
  std::string heading() const;

 private:
  const Group& group_;
  MicroBatcher& batcher_;
  const Call& call_;
  std::int64_t limit_;
  std::optional<SampleRange> failed_;
};

/// Notices, while it lives, whether this thread takes BatchNorm's statistics from a batch.
class BatchNormWatch {
 public:
  BatchNormWatch();
  BatchNormWatch(const BatchNormWatch&) = delete;
  BatchNormWatch& operator=(const BatchNormWatch&) = delete;
  ~BatchNormWatch() { at::removeCallback(handle_); }

  bool has_seen_any() const;

 private:
  std::int64_t seen_before_;
  at::CallbackHandle handle_;
};

}  // namespace allstep::detail
