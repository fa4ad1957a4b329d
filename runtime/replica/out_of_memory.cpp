#include "runtime/replica/out_of_memory.h"

#include <algorithm>
#include <array>

#include "collectives/diagnosis.h"
#include "common/text.h"
#include "runtime/comm/comm.h"

namespace allstep::detail {
namespace {

/// LibTorch's callbacks are plain functions, which can reach nothing but globals.
thread_local std::int64_t batch_norms_in_training = 0;

std::unique_ptr<at::ObserverContext> count_batch_norms(const at::RecordFunction& operation) {
  constexpr std::size_t kUsesStatisticsOfInput = 5;
  const std::string_view name = operation.name();
  // instance_norm() calls batch_norm() once, on each sample by itself.
  const int change = name == "aten::batch_norm" ? 1 : name == "aten::instance_norm" ? -1 : 0;
  if (change != 0 && operation.inputs()[kUsesStatisticsOfInput].toBool()) {
    batch_norms_in_training += change;
  }
  return nullptr;
}

}  // namespace

bool tells_of_failed_allocation(std::string_view message) {
  constexpr std::array<std::string_view, 4> kSigns{"can't allocate memory", "std::bad_alloc",
                                                   "out of memory", "MemoryError"};
  return std::ranges::any_of(
      kSigns, [&](std::string_view sign) { return message.find(sign) != std::string_view::npos; });
}

std::optional<std::string> failed_allocation(const std::exception_ptr& error) {
  std::string message;
  try {
    std::rethrow_exception(error);
  } catch (const c10::OutOfMemoryError& own) {
    return own.what_without_backtrace();
  } catch (const c10::Error& own) {
    message = own.what_without_backtrace();
  } catch (const std::exception& own) {
    message = own.what();
  }
  return tells_of_failed_allocation(message) ? std::optional(message) : std::nullopt;
}

MemoryRetries::MemoryRetries(const Group& group, MicroBatcher& batcher, const Call& call)
    : group_(group), batcher_(batcher), call_(call), limit_(batcher.limit()) {}

std::string MemoryRetries::heading() const {
  return concat("at ", call_.place(), ", rank ", group_.state().global_rank(group_.rank()),
                " has too little memory");
}

// Another process may have held the memory for a moment, so even one sample gets a second try.
void MemoryRetries::shrink(SampleRange failed, const std::string& message) {
  if (failed.size() <= 1 && failed_ && failed_->begin == failed.begin && failed_->size() <= 1) {
    throw TooLargeForMemory(concat(heading(), " for a single sample: ", message));
  }
  failed_ = failed;
  if (failed.size() > 1) batcher_.halve(failed.size());
}

void MemoryRetries::succeed() {
  if (std::exchange(limit_, batcher_.limit()) == batcher_.limit()) return;
  warn(concat(heading(), " for its share, and goes on with a micro-batch size of ", limit_));
}

BatchNormWatch::BatchNormWatch()
    : seen_before_(batch_norms_in_training),
      handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(count_batch_norms)
                                             .needsInputs(true)
                                             .scopes({at::RecordScope::FUNCTION}))) {}

bool BatchNormWatch::has_seen_any() const { return batch_norms_in_training > seen_before_; }

}  // namespace allstep::detail
