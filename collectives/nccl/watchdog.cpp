#include "collectives/nccl/watchdog.h"

#include <algorithm>
#include <cmath>

#include "collectives/diagnosis.h"
#include "collectives/nccl/last_resort.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail::nccl {
namespace {

using Lock = std::unique_lock<std::mutex>;

constexpr Seconds kWatchdogTick{0.02};
/// How long the watchdog waits for the poller's news before it judges without them.
constexpr Seconds kWaitForPoller{0.1};
constexpr Seconds kLongestPause{1e-3};
constexpr Seconds kBetweenInterruptChecks{0.1};
/// An aborted kernel skips its data but still signals its peers, whose kernels then end with stale
/// data. So peers get this long to hear of the failure and raise their own flags.
constexpr Seconds kNoticeBeforeAbort{0.3};
/// NCCL may take as long as the timeout to end, and at least this long.
constexpr Seconds kLeastTimeToEnd{10};
/// How long closing waits for queued work while an exception unwinds.
constexpr Seconds kWaitWhileUnwinding{1};
/// How long closing waits for the other ranks to close, and then for NCCL, before it aborts.
constexpr Seconds kWaitForPeers{2};
constexpr Seconds kWaitForFinalize{20};

std::string text_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an interruption";
  }
}

}  // namespace

struct Watchdog::NcclWork final : Work {
  NcclWork(Watchdog& owner, Collective collective)
      : owner(owner), collective(std::move(collective)) {}

  void wait() override {
    if (succeeded) return owner.completions_.drop_buffers();
    owner.serve_caller([&] { owner.await([&] { return succeeded.load(); }); });
  }
  void hasten() override {
    owner.attempt([&] { owner.retire(); });
    const Lock lock(owner.mutex_);
    owner.hasten_until(collective.sequence);
  }
  void order_before(Stream stream) override { owner.order(*this, stream); }

  Watchdog& owner;
  Collective collective;  ///< Once it is queued, its producers are those that have not joined it.
  OwnedEvent end;         ///< Set once NCCL has queued the work, until the work has ended.
  std::atomic<bool> succeeded = false;
};

Watchdog::Watchdog(const Communicator& owner, const Gpu& gpu, Monitor& monitor,
                   FailureFlag& failure_flag, Session& session)
    : owner_(owner),
      gpu_(gpu),
      monitor_(monitor),
      failure_flag_(failure_flag),
      session_(session),
      wait_(std::in_place, 1, owner.timeout(), [] { return "the start of NCCL"; }),
      poller_([this] { poll(); }),
      watchdog_([this] { watch(); }) {}

void Watchdog::await_start() {
  serve_caller([&] { await([&] { return session_.is_ready(); }); });
  const Lock lock(mutex_);
  wait_.reset();
}

WorkPtr Watchdog::launch(Collective collective, cudaStream_t stream,
                         const std::function<void(const Collective&)>& enqueue) {
  const auto work = std::make_shared<NcclWork>(*this, std::move(collective));
  OwnedEvent end = admit(work);
  if (!end) end = gpu_.make_event();
  enqueue(work->collective);
  // Until NCCL is ready the work is not on the stream, and an event would not cover it. That
  // takes long only when NCCL connects to its peers, which it does on first use.
  await([&] { return session_.is_ready(); });
  gpu_.record(end, stream);
  const Lock lock(mutex_);
  work->end = std::move(end);
  return work;
}

/// Puts the work under the watchdog's eye, and returns a spare event if there is one.
OwnedEvent Watchdog::admit(const std::shared_ptr<NcclWork>& work) {
  const Lock lock(mutex_);
  pending_.push_back(work);
  if (!wait_) wait_.emplace(work->collective, owner_.timeout());
  check_that_all_can_end();
  if (spare_events_.empty()) return nullptr;
  OwnedEvent spare = std::move(spare_events_.back());
  spare_events_.pop_back();
  return spare;
}

void Watchdog::order(NcclWork& work, Stream stream) {
  if (work.succeeded) return completions_.drop_buffers();
  std::shared_ptr<void> released;  // Dropped last, outside the lock.
  serve_caller([&] {
    Lock lock(mutex_);
    const OwnedEvent end = work.end;
    lock.unlock();
    if (end) gpu_.make_wait(static_cast<cudaStream_t>(stream), end);
    lock.lock();
    // To its producers the collective is now like work of their own, so an allocator that orders
    // by stream may hand the memory out again.
    Buffer& buffer = work.collective.buffer;
    const bool last = std::erase(buffer.producers, stream) > 0 && buffer.producers.empty();
    if (last && !is_in_continuation()) released = std::move(buffer.owner);
  });
}

/// Runs `action` unless something has failed, and keeps what it throws as the failure.
void Watchdog::attempt(const std::function<void()>& action) {
  if (failed_) return;
  try {
    try {
      const Gpu::Scope scope(gpu_);
      action();
    } catch (const VendorError& error) {
      explain(error);
    }
  } catch (...) {
    const Lock lock(mutex_);
    fail(std::current_exception());
  }
}

void Watchdog::serve_caller(const std::function<void()>& action) {
  ++callers_;
  attempt(action);
  Lock lock(mutex_);
  --callers_;
  report_failure();
  lock.unlock();
  completions_.drop_buffers();
}

void Watchdog::await(const std::function<bool()>& is_over) {
  const Stopwatch stopwatch;
  for (Stopwatch unchecked; !failed_; stopwatch.pause(kLongestPause)) {
    retire();
    if (is_over()) return monitor_.check_agreement();
    if (unchecked.waited() < kBetweenInterruptChecks) continue;
    unchecked = {};
    owner_.check_interrupt();
  }
}

/// Lets go of the collectives that have ended. Several threads may be at it.
void Watchdog::retire() {
  for (Lock lock(mutex_); !pending_.empty();) {
    const std::shared_ptr<NcclWork> work = pending_.front();
    const OwnedEvent end = work->end;
    lock.unlock();
    const bool over = end && gpu_.has_happened(end);
    session_.is_ready();  // After the event, because an error also makes a kernel end.
    lock.lock();
    if (!over || is_ending()) return;
    if (work->succeeded) continue;
    monitor_.ended(work->collective);
    ended_ = work->collective.sequence;
    spare_events_.push_back(std::move(work->end));
    completions_.end(*work, std::move(work->collective.buffer.owner));
    work->succeeded = true;
    wait_.reset();
    pending_.pop_front();
    if (!pending_.empty()) wait_.emplace(pending_.front()->collective, owner_.timeout());
  }
}

void Watchdog::explain(const VendorError& error) {
  Lock lock(mutex_);
  if (failure_) return;
  failure_flag_.raise();
  const auto described = pending_.empty() ? nullptr : pending_.front();  // The wait refers to it.
  const auto wait =
      wait_.value_or(Monitor::Wait(0, owner_.timeout(), [] { return "no collective"; }));
  lock.unlock();
  monitor_.explain(wait, error.what());
}

void Watchdog::fail(const std::exception_ptr& failure) {
  if (failure_) return;
  failure_ = failure;
  failed_ = true;
  failure_flag_.raise();
  monitor_.announce_failure(failure);
  end_pending(failure);
  changed_.notify_all();
}

/// They keep their buffers, which the GPU may still touch.
void Watchdog::end_pending(const std::exception_ptr& failure) {
  for (const auto& work : pending_) completions_.end(*work, nullptr, failure);
}

void Watchdog::report_failure() {
  if (!failure_) return;
  noticed_ = true;
  std::rethrow_exception(failure_);
}

void Watchdog::print_failure_if_unnoticed() {
  // The launcher has said why it dissolved the group, and the program's next call throws.
  if (!failure_ || owner_.members().is_dissolved() || std::exchange(noticed_, true)) return;
  warn("NCCL was aborted, so the latest results on the GPU are void: " + text_of(failure_));
}

void Watchdog::hasten_until(std::uint64_t sequence) {
  hastened_until_ = std::max(hastened_until_, sequence);
  changed_.notify_all();
}

/// A peer that has gone aborts its kernels, which may let any of this rank's end with stale data.
/// So the failure cannot wait until such a collective is the first of those pending.
void Watchdog::check_that_all_can_end() {
  const std::uint64_t last = monitor_.last_possible();
  if (pending_.empty() || pending_.back()->collective.sequence <= last) return;
  const auto doomed = std::ranges::find_if(
      pending_, [&](const auto& work) { return work->collective.sequence > last; });
  Monitor::Wait wait((*doomed)->collective, owner_.timeout());
  monitor_.check(wait);
}

void Watchdog::judge() {
  try {
    owner_.members().check_alarm();
    monitor_.check_agreement();
    if (wait_) monitor_.check(*wait_);
    check_that_all_can_end();
  } catch (...) {
    fail(std::current_exception());
  }
}

/// The poller. It looks when the watchdog asks, and often while work is hastened.
void Watchdog::poll() {
  for (Lock lock(mutex_); !is_ending();) {
    const bool asked = poll_is_due_;
    const bool any = !pending_.empty();
    lock.unlock();
    if (any) attempt([&] { retire(); });
    completions_.run_continuations();
    lock.lock();
    if (asked) {
      poll_is_due_ = false;
      changed_.notify_all();
    }
    const auto hurries = [&] { return ended_ < hastened_until_; };
    if (hurries()) {
      changed_.wait_for(lock, kLongestPause);
    } else {
      changed_.wait(lock, [&] { return poll_is_due_ || hurries() || is_ending(); });
    }
  }
}

/// The watchdog. The program may be blocked behind a kernel that only an abort will end.
void Watchdog::watch() {
  Lock lock(mutex_);
  while (!changed_.wait_for(lock, kWatchdogTick, [&] { return is_ending(); })) {
    poll_is_due_ = true;
    changed_.notify_all();
    changed_.wait_for(lock, kWaitForPoller, [&] { return !poll_is_due_ || is_ending(); });
    if (!is_ending() && (wait_ || owner_.members().is_dissolved())) judge();
  }
  if (!failure_) return;
  // Before the abort, which lets a host that is blocked on the GPU read what is void.
  if (callers_ == 0) print_failure_if_unnoticed();
  lock.unlock();
  supervise([&] { abort(); });
  completions_.run_continuations();
}

/// Peers must have been told that this rank has gone.
void Watchdog::abort() {
  if (aborted_) return;
  if (owner_.size() > 1 && ended_ < owner_.calls()) std::this_thread::sleep_for(kNoticeBeforeAbort);
  gpu_.api().set_device(gpu_.index());
  session_.abort();
  aborted_ = true;
}

void Watchdog::supervise(const std::function<void()>& ending) {
  finish_or_exit(ending, std::max(owner_.timeout(), kLeastTimeToEnd), [&](Seconds waited) {
    const Lock lock(mutex_);
    return concat("rank ", owner_.members().id(), " has waited ", std::round(waited.count()),
                  " s for NCCL to end, so its GPU is stuck",
                  failure_ ? "; NCCL was aborted after this: " + text_of(failure_) : "");
  });
}

void Watchdog::close(const std::function<void()>& release) {
  const bool unwinding = std::uncaught_exceptions() > 0;
  Lock lock(mutex_);
  // The last step is usually still queued. The watchdog keeps its deadline.
  hasten_until(owner_.calls());
  for (const Stopwatch stopwatch; !pending_.empty() && !failure_;) {
    if (unwinding && stopwatch.waited() > kWaitWhileUnwinding) break;
    changed_.wait_for(lock, kLongestPause);
  }
  closing_ = true;
  const bool idle = pending_.empty();
  if (!idle) failure_flag_.raise();
  changed_.notify_all();
  lock.unlock();
  watchdog_.join();

  // Finalizing waits for peers, so it is safe only once they are known to be doing the same.
  const bool orderly = monitor_.leave(unwinding || failed_ ? Seconds(0) : kWaitForPeers);
  supervise([&] {
    attempt([&] {
      monitor_.check_agreement();
      if (orderly && idle) session_.finalize(kWaitForFinalize);
    });
    abort();
    poller_.join();
    release();
  });
  lock.lock();
  print_failure_if_unnoticed();
  end_pending(std::make_exception_ptr(Error("the group was closed")));
  lock.unlock();
  completions_.run_continuations();
}

}  // namespace allstep::detail::nccl
