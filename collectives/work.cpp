#include "collectives/work.h"

#include <utility>

#include "collectives/diagnosis.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

thread_local bool in_continuation = false;

void run_continuation(const std::function<void()>& continuation) {
  const bool outer = std::exchange(in_continuation, true);
  try {
    continuation();
  } catch (const std::exception& error) {
    warn(concat("what was to follow a collective has failed: ", error.what()));
  }
  in_continuation = outer;
}

}  // namespace

bool is_in_continuation() { return in_continuation; }

bool Work::poll() {
  if (!has_ended()) hasten();
  if (!has_ended()) return false;
  rethrow_failure();
  return true;
}

void Work::then(Continuation next) {
  std::unique_lock lock(mutex_);
  if (has_ended()) {
    lock.unlock();
    return run_continuation([&] { next(failure_); });
  }
  continuations_.push_back(std::move(next));
  lock.unlock();
  hasten();
}

void Completions::end(Work& work, std::shared_ptr<void> buffer, const std::exception_ptr& failure) {
  const std::scoped_lock locks(work.mutex_, mutex_);
  if (buffer) {
    buffers_.push_back(std::move(buffer));
    has_buffers_.store(true, std::memory_order_release);
  }
  if (work.has_ended()) return;
  for (Work::Continuation& next : std::exchange(work.continuations_, {})) {
    continuations_.emplace_back([next = std::move(next), failure] { next(failure); });
    has_continuations_.store(true, std::memory_order_release);
  }
  work.failure_ = failure;
  work.ended_.store(true, std::memory_order_release);
}

void Completions::run_continuations() {
  if (!has_continuations_) return;
  std::unique_lock lock(mutex_);
  has_continuations_ = false;
  const auto due = std::exchange(continuations_, {});
  lock.unlock();
  for (const auto& continuation : due) run_continuation(continuation);
}

void Completions::drop_buffers() {
  if (!has_buffers_ || in_continuation) return;
  std::vector<std::shared_ptr<void>> dropped;
  const std::lock_guard lock(mutex_);  // Released before the buffers are.
  has_buffers_ = false;
  dropped.swap(buffers_);
}

}  // namespace allstep::detail
