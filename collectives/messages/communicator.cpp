#include "collectives/messages/communicator.h"

#include "collectives/messages/memory.h"
#include "common/deadline.h"

namespace allstep::detail::messages {
namespace {

/// A transport moves data only while it is being called. These are the pauses between calls.
constexpr Seconds kSpin{100e-6};
constexpr Seconds kShortestPause{50e-6};
constexpr Seconds kLongestPause{1e-3};
constexpr Seconds kLongestBackgroundPause{4e-3};
/// MPI reads one fragment a call, and a large message has several.
constexpr int kCallsInARow = 4;

/// Waking the progress thread only costs a caller that waits at once. After this many such waits in
/// a row it is left asleep, and merely looks in now and then.
constexpr int kPromptWaits = 16;
constexpr Seconds kPrompt{50e-6};
constexpr Seconds kLookIn{0.02};

constexpr Seconds kBetweenChecks{5e-3};
constexpr Seconds kBetweenInterruptChecks{0.1};

}  // namespace

struct MessageCommunicator::MessageWork final : Work {
  MessageWork(MessageCommunicator& owner, Collective collective)
      : owner(owner), collective(std::move(collective)) {}

  void wait() override {
    owner.wait_for(*this);
    rethrow_failure();
  }
  void hasten() override { owner.work_to_do_.notify_one(); }

  MessageCommunicator& owner;
  Collective collective;
  bool probes_first = false;
  Clock::time_point started = Clock::now();
};

MessageCommunicator::MessageCommunicator(std::string_view backend, std::unique_ptr<Monitor> monitor,
                                         std::unique_ptr<Transport> transport,
                                         const Options& options)
    : Communicator(transport->members(), options.timeout),
      backend_(backend),
      transport_(std::move(transport)),
      monitor_(std::move(monitor)),
      link_(*transport_, options.hosts.empty() ? monitor_->hosts() : options.hosts,
            options.compression),
      schedule_(std::make_unique<Schedule>(link_, options.piece_bytes)),
      follower_(std::make_unique<Schedule>(*schedule_)),
      probe_(*transport_, link_, *schedule_),
      progress_([this] { make_progress(); }) {}

void MessageCommunicator::drain() {
  try {
    members().check_alarm();
  } catch (...) {
    const std::lock_guard lock(drive_mutex_);
    fail_pending(std::current_exception());
  }
  completions_.run_continuations();
}

void MessageCommunicator::throw_if_failed() {
  members().check_alarm();
  const std::lock_guard lock(queue_mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

Allocation MessageCommunicator::allocate(std::size_t bytes, const Call& /*call*/) {
  const auto memory = message_memory(bytes);
  return {memory, memory.get(), {}};
}

WorkPtr MessageCommunicator::start(Collective collective) {
  completions_.drop_buffers();
  monitor_->started(collective);
  auto work = std::make_shared<MessageWork>(*this, std::move(collective));
  work->probes_first = probe_.is_due_before(work->collective);
  const std::lock_guard lock(queue_mutex_);
  if (failure_) std::rethrow_exception(failure_);
  queue_.push_back(work);
  if (prompt_waits_ < kPromptWaits) work_to_do_.notify_one();
  return work;
}

void MessageCommunicator::wait_for(const MessageWork& work) {
  const bool prompt = Clock::now() - work.started < kPrompt;
  prompt_waits_ = prompt ? std::min(prompt_waits_ + 1, kPromptWaits) : 0;
  ++waiters_;
  try {
    Stopwatch stalled;
    for (Stopwatch unchecked; !work.has_ended();) {
      if (drive() != Progress::None) {
        stalled = {};
      } else if (stalled.waited() > kSpin) {
        stalled.pause(kLongestPause);
      }
      if (unchecked.waited() < kBetweenInterruptChecks) continue;
      check_interrupt();
      unchecked = {};
    }
  } catch (...) {
    // The caller may free the buffer now, so the collective cannot go on behind its back.
    const std::lock_guard lock(drive_mutex_);
    fail(std::current_exception());
  }
  {
    const std::lock_guard lock(queue_mutex_);
    if (--waiters_ == 0 && !queue_.empty()) work_to_do_.notify_one();
  }
  completions_.run_continuations();
  completions_.drop_buffers();
}

// This thread may share its core with backward, so it calls only a few times for each step of the
// schedule. On a slow link that is seldom, and the kernel's buffers keep the link busy meanwhile.
void MessageCommunicator::make_progress() {
  Stopwatch stalled;
  Seconds usual_stall{0};
  bool has_paused = false;
  std::unique_lock lock(queue_mutex_);
  while (!closing_) {
    if (queue_.empty() || waiters_ > 0) {
      work_to_do_.wait_for(lock, kLookIn);
      stalled = {};
      continue;
    }
    lock.unlock();
    bool moved = false;
    for (int call = 0; call < kCallsInARow && !moved; ++call) moved = drive() != Progress::None;
    if (moved) {
      if (std::exchange(has_paused, false)) {
        usual_stall += (std::min(stalled.waited(), 4 * kLongestBackgroundPause) - usual_stall) / 4;
      }
      stalled = {};
    } else {
      has_paused = true;
      std::this_thread::sleep_for(std::clamp(std::max(usual_stall / 4, stalled.waited() / 4),
                                             kShortestPause, kLongestBackgroundPause));
    }
    lock.lock();
  }
}

Schedule::Progress MessageCommunicator::drive() {
  const Progress progress = drive_alone();
  completions_.run_continuations();
  return progress;
}

Schedule::Progress MessageCommunicator::drive_alone() {
  const std::lock_guard lock(drive_mutex_);
  try {
    if (!current_ && !begin_next()) return Progress::None;
    const Progress progress = advance();
    if (progress == Progress::Ended) {
      end_current();
      if (follower_has_begun_) begin_next();
    }
    return progress;
  } catch (...) {
    fail(std::current_exception());
    return Progress::Ended;
  }
}

bool MessageCommunicator::begin_next() {
  {
    const std::lock_guard lock(queue_mutex_);
    if (queue_.empty()) return false;
    current_ = queue_.front();
  }
  wait_.emplace(current_->collective, timeout());
  checked_ = Clock::now();
  if (std::exchange(follower_has_begun_, false)) {
    std::swap(schedule_, follower_);
  } else if (current_->probes_first) {
    probe_.begin(current_->collective);
  } else {
    schedule_->begin(current_->collective);
  }
  return true;
}

void MessageCommunicator::begin_follower() {
  std::unique_lock lock(queue_mutex_);
  if (queue_.size() < 2 || queue_[1]->probes_first) return;
  const Collective& next = queue_[1]->collective;
  if (!schedule_->makes_way_for(next)) return;
  lock.unlock();
  follower_has_begun_ = true;
  follower_->begin(next);
  follower_->post_ahead();
}

Schedule::Progress MessageCommunicator::advance() {
  Progress progress = Progress::None;
  try {
    if (probe_.is_running()) {
      progress = probe_.advance();
      if (!probe_.is_running()) schedule_->begin(current_->collective);
    } else {
      progress = schedule_->advance();
      if (progress != Progress::Ended && !follower_has_begun_) begin_follower();
    }
  } catch (const TransportError& error) {
    monitor_->explain(*wait_, error.what());
  }
  if (progress == Progress::None && Clock::now() - checked_ > kBetweenChecks) {
    monitor_->check(*wait_);
    checked_ = Clock::now();
  }
  return progress;
}

void MessageCommunicator::end_current() {
  monitor_->ended(current_->collective);
  const std::lock_guard lock(queue_mutex_);
  queue_.pop_front();
  const auto work = std::exchange(current_, nullptr);
  completions_.end(*work, std::move(work->collective.buffer.owner));
}

void MessageCommunicator::fail(const std::exception_ptr& failure) {
  monitor_->announce_failure(failure);
  try {
    std::rethrow_exception(failure);
  } catch (const MismatchError&) {  // NOLINT(bugprone-empty-catch): all ranks are still there.
  } catch (...) {
    if (current_) note_lost_peer();
  }
  fail_pending(failure);
}

void MessageCommunicator::fail_pending(const std::exception_ptr& failure) {
  if (current_) {
    std::array memory{schedule_->abandon(), follower_->abandon(), probe_.abandon()};
    link_.abandon(std::make_shared<decltype(memory)>(std::move(memory)));
  }
  current_ = nullptr;
  follower_has_begun_ = false;
  const std::lock_guard lock(queue_mutex_);
  if (!failure_) failure_ = failure;
  for (const auto& work : std::exchange(queue_, {})) {
    completions_.end(*work, std::move(work->collective.buffer.owner), failure_);
  }
}

void MessageCommunicator::close() {
  {
    const std::lock_guard lock(queue_mutex_);
    if (std::exchange(closing_, true)) return;
  }
  work_to_do_.notify_one();
  progress_.join();
  std::unique_lock lock(drive_mutex_);
  monitor_->leave(Seconds(0));
  fail_pending(std::make_exception_ptr(Error("the group was closed")));
  lock.unlock();
  completions_.run_continuations();
}

}  // namespace allstep::detail::messages
