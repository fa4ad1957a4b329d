#include "collectives/shm/queue.h"

#include <algorithm>
#include <utility>

#include "collectives/diagnosis.h"
#include "collectives/stacks/reporter.h"
#include "common/text.h"

namespace allstep::detail::shm {
namespace {

constexpr std::chrono::milliseconds kTick{50};
constexpr std::size_t kWorthOverlapping = std::size_t{256} << 10;

}  // namespace

struct Queue::ShmWork : Work {
  ShmWork(Queue& queue, Collective collective, SharedLocation location)
      : queue(queue), collective(std::move(collective)), location(std::move(location)) {}

  void wait() override {
    queue.wait_for(*this);
    rethrow_failure();
  }
  void hasten() override { queue.run_in_background(*this); }

  Queue& queue;
  Collective collective;
  SharedLocation location;
  bool is_open = false;
};

Queue::Queue(const Communicator& owner, Rounds& rounds, bool spare_core)
    : members_(owner.members()),
      rounds_(rounds),
      algorithms_(rounds),
      spare_core_(spare_core),
      check_interrupt_([&owner] { owner.check_interrupt(); }),
      check_closing_([this] {
        if (closing_) throw Error("the group was closed");
      }),
      progress_([this] { make_progress(); }) {}

Queue::~Queue() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  work_to_do_.notify_one();
  progress_.join();
  if (!failure_) failure_ = std::make_exception_ptr(Error("the group was closed"));
  while (!pending_.empty()) {
    std::unique_lock lock(mutex_);
    run_first(lock, /*in_background=*/true);
  }
}

WorkPtr Queue::push(Collective collective, SharedLocation location) {
  completions_.drop_buffers();
  auto work = std::make_shared<ShmWork>(*this, std::move(collective), std::move(location));
  const std::lock_guard lock(mutex_);
  pending_.push_back(work);
  if (spare_core_ && work->collective.buffer.bytes() >= kWorthOverlapping) {
    overlap_until_ = work->collective.sequence;
    work_to_do_.notify_one();
  }
  return work;
}

void Queue::throw_if_failed() {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void Queue::drain() {
  std::unique_lock lock(mutex_);
  work_ended_.wait(lock, [&] { return !running_; });
}

void Queue::run_in_background(const ShmWork& work) {
  const std::lock_guard lock(mutex_);
  overlap_until_ = std::max(overlap_until_, work.collective.sequence);
  work_to_do_.notify_one();
}

void Queue::wait_for(const ShmWork& work) {
  std::unique_lock lock(mutex_);
  while (!work.has_ended()) {
    if (running_ && runner_ == std::this_thread::get_id()) {
      throw Error(concat("a signal handler cannot wait for ", work.collective.describe(),
                         ", since it has interrupted an earlier collective halfway"));
    }
    const bool has_moved = running_
                               ? work_ended_.wait_for(lock, kTick) == std::cv_status::no_timeout
                               : run_first(lock, /*in_background=*/false);
    if (!has_moved) check_interrupt(lock, work);
  }
  lock.unlock();
  completions_.drop_buffers();
}

void Queue::check_interrupt(std::unique_lock<std::mutex>& lock, const ShmWork& work) {
  std::exception_ptr interruption;
  ++checking_;
  lock.unlock();
  try {
    check_interrupt_();
  } catch (...) {
    interruption = std::current_exception();
  }
  lock.lock();
  --checking_;
  if (!interruption) return;
  if (!running_ && !work.has_ended()) {
    interruption_ = interruption;
  } else if (!members_.is_dissolved()) {  // Or the thread that holds the buffer gives up too.
    std::rethrow_exception(interruption);
  }
}

bool Queue::run_first(std::unique_lock<std::mutex>& lock, bool in_background) {
  const std::shared_ptr<ShmWork> work = pending_.front();
  running_ = true;
  runner_ = std::this_thread::get_id();
  std::exception_ptr failure = failure_;
  const std::exception_ptr interruption = std::exchange(interruption_, nullptr);
  lock.unlock();
  try {
    const Waiter waiter{work->collective, !in_background || spare_core_,
                        in_background ? check_closing_ : check_interrupt_};
    if (interruption) std::rethrow_exception(interruption);
    if (!failure) {
      members_.check_alarm();
      if (!std::exchange(work->is_open, true)) algorithms_.open(work->collective, work->location);
      while (!rounds_.await_opening(waiter)) {
        if (!in_background) {
          lock.lock();
          running_ = false;
          work_ended_.notify_all();
          return false;
        }
        check_closing_();
      }
      algorithms_.finish(waiter, work->location);
    }
  } catch (const PeerError& error) {
    report_blame(launcher_, error);
    rounds_.blame(error);
    failure = std::current_exception();
  } catch (...) {
    failure = std::current_exception();
  }
  work->location = {};
  // A thread of the program need not put that off.
  if (!in_background) work->collective.buffer.owner.reset();
  lock.lock();
  pending_.pop_front();
  failure_ = failure;
  completions_.end(*work, std::move(work->collective.buffer.owner), failure);
  running_ = false;
  work_ended_.notify_all();
  if (!in_background && overlap_until_ > work->collective.sequence) work_to_do_.notify_one();
  lock.unlock();
  completions_.run_continuations();
  lock.lock();
  return true;
}

void Queue::make_progress() {
  std::unique_lock lock(mutex_);
  std::uint64_t last_seen = 0;
  std::uint64_t overdue_until = 0;
  while (!closing_) {
    if (rounds_.take_warning()) stacks::note_awaited();
    if (!running_ && checking_ == 0 && !pending_.empty() &&
        pending_.front()->collective.sequence <= std::max(overlap_until_, overdue_until)) {
      run_first(lock, /*in_background=*/true);
    } else if (work_to_do_.wait_for(lock, kTick) == std::cv_status::timeout) {
      overdue_until = last_seen;
      if (!pending_.empty()) last_seen = pending_.back()->collective.sequence;
    }
  }
}

}  // namespace allstep::detail::shm
