#include "collectives/mpi/communicator.h"

#include <deque>

#include "collectives/monitor/monitor.h"
#include "collectives/mpi/memory.h"
#include "collectives/mpi/schedule.h"
#include "common/deadline.h"

namespace allstep::detail::mpi {
namespace {

using Clock = Monitor::Clock;
using Progress = Schedule::Progress;

/// MPI moves data only while it is being called. These are the pauses between calls.
constexpr Seconds kSpin{100e-6};
constexpr Seconds kShortestPause{50e-6};
constexpr Seconds kLongestPause{1e-3};

/// Waking the progress thread only costs a caller that waits at once. After this many such waits in
/// a row it is left asleep, and merely looks in now and then.
constexpr int kPromptWaits = 16;
constexpr Seconds kPrompt{50e-6};
constexpr Seconds kLookIn{0.02};

constexpr Seconds kBetweenChecks{5e-3};
constexpr Seconds kBetweenInterruptChecks{0.1};

/// Collectives run in order, driven by a thread that waits for one, or else by the progress thread.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(Library& library, std::unique_ptr<Channel> channel, Store& store,
                  const MpiOptions& options)
      : Communicator(channel->members(), options.timeout),
        library_(library),
        channel_(std::move(channel)),
        monitor_(members(), store, "mpi/monitor"),
        schedule_(*channel_, options.piece_bytes),
        progress_([this] { make_progress(); }),
        closer_(library_.add([this] { close(); })) {}

  ~MpiCommunicator() override {
    library_.remove(closer_);
    close();
  }

  std::string_view backend() const override { return "mpi"; }
  void extend_timeout(Seconds extra) override { monitor_.extend_deadline(extra); }

  void throw_if_failed() override {
    const std::lock_guard lock(queue_mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

  Allocation allocate(std::size_t bytes, const Call& /*call*/) override {
    const auto memory = message_memory(bytes);
    return {memory, memory.get(), {}};
  }

 private:
  struct MpiWork final : Work {
    MpiWork(MpiCommunicator& owner, Collective collective)
        : owner(owner), collective(std::move(collective)) {}

    void wait() override {
      owner.wait_for(*this);
      rethrow_failure();
    }
    void hasten() override { owner.work_to_do_.notify_one(); }

    MpiCommunicator& owner;
    Collective collective;
    Clock::time_point started = Clock::now();
  };

  WorkPtr start(Collective collective) override {
    completions_.drop_buffers();
    monitor_.started(collective);
    auto work = std::make_shared<MpiWork>(*this, std::move(collective));
    const std::lock_guard lock(queue_mutex_);
    if (failure_) std::rethrow_exception(failure_);
    queue_.push_back(work);
    if (prompt_waits_ < kPromptWaits) work_to_do_.notify_one();
    return work;
  }

  void wait_for(const MpiWork& work) {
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

  void make_progress() {
    Stopwatch stalled;
    std::unique_lock lock(queue_mutex_);
    while (!closing_) {
      if (queue_.empty() || waiters_ > 0) {
        work_to_do_.wait_for(lock, kLookIn);
        stalled = {};
        continue;
      }
      lock.unlock();
      if (drive() != Progress::None) {
        stalled = {};
      } else {
        std::this_thread::sleep_for(
            std::clamp(stalled.waited() / 10, kShortestPause, kLongestPause));
      }
      lock.lock();
    }
  }

  /// Takes the first collective as far as it goes without waiting, one step at most.
  Progress drive() {
    const Progress progress = drive_alone();
    completions_.run_continuations();
    return progress;
  }

  Progress drive_alone() {
    const std::lock_guard lock(drive_mutex_);
    try {
      if (!current_ && !begin_next()) return Progress::None;
      const Progress progress = advance();
      if (progress == Progress::Ended) end_current();
      return progress;
    } catch (...) {
      fail(std::current_exception());
      return Progress::Ended;
    }
  }

  bool begin_next() {
    {
      const std::lock_guard lock(queue_mutex_);
      if (queue_.empty()) return false;
      current_ = queue_.front();
    }
    wait_.emplace(current_->collective, timeout());
    checked_ = Clock::now();
    schedule_.begin(current_->collective);
    return true;
  }

  Progress advance() {
    Progress progress = Progress::None;
    try {
      progress = schedule_.advance();
    } catch (const CallError& error) {
      monitor_.explain(*wait_, error.what());
    }
    if (progress == Progress::None && Clock::now() - checked_ > kBetweenChecks) {
      monitor_.check(*wait_);
      checked_ = Clock::now();
    }
    return progress;
  }

  void end_current() {
    monitor_.ended(current_->collective);
    const std::lock_guard lock(queue_mutex_);
    queue_.pop_front();
    const auto work = std::exchange(current_, nullptr);
    completions_.end(*work, std::move(work->collective.buffer.owner));
  }

  void fail(const std::exception_ptr& failure) {
    monitor_.announce_failure(failure);
    try {
      std::rethrow_exception(failure);
    } catch (const MismatchError&) {  // NOLINT(bugprone-empty-catch): all ranks are still there.
    } catch (...) {
      if (current_) library_.never_finalize();
    }
    fail_pending(failure);
  }

  void fail_pending(const std::exception_ptr& failure) {
    if (current_) schedule_.abandon();
    current_ = nullptr;
    const std::lock_guard lock(queue_mutex_);
    if (!failure_) failure_ = failure;
    for (const auto& work : std::exchange(queue_, {})) {
      completions_.end(*work, std::move(work->collective.buffer.owner), failure_);
    }
  }

  void close() {
    {
      const std::lock_guard lock(queue_mutex_);
      if (std::exchange(closing_, true)) return;
    }
    work_to_do_.notify_one();
    progress_.join();
    std::unique_lock lock(drive_mutex_);
    monitor_.leave(Seconds(0));
    fail_pending(std::make_exception_ptr(Error("the group was closed")));
    lock.unlock();
    completions_.run_continuations();
  }

  Library& library_;
  std::unique_ptr<Channel> channel_;
  Monitor monitor_;
  Completions completions_;

  /// Taken before queue_mutex_, which start() must always find free soon.
  std::mutex drive_mutex_;
  Schedule schedule_;
  std::shared_ptr<MpiWork> current_;
  std::optional<Monitor::Wait> wait_;
  Clock::time_point checked_;

  std::mutex queue_mutex_;
  std::condition_variable work_to_do_;
  std::deque<std::shared_ptr<MpiWork>> queue_;
  std::exception_ptr failure_;
  bool closing_ = false;

  std::atomic<int> waiters_ = 0;
  std::atomic<int> prompt_waits_ = 0;
  std::thread progress_;
  Library::Closers::iterator closer_;
};

}  // namespace

std::unique_ptr<Communicator> connect(Library& library, std::unique_ptr<Channel> channel,
                                      Store& store, const MpiOptions& options) {
  return std::make_unique<MpiCommunicator>(library, std::move(channel), store, options);
}

}  // namespace allstep::detail::mpi
