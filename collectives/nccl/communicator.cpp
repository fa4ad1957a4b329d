#include "collectives/nccl/communicator.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>

#include "collectives/diagnosis.h"
#include "collectives/monitor/monitor.h"
#include "collectives/nccl/failure_flag.h"
#include "collectives/nccl/session.h"
#include "collectives/setup_error.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail::nccl {
namespace {

using Lock = std::unique_lock<std::mutex>;

constexpr Seconds kWatchdogTick{0.02};
constexpr Seconds kLongestPause{1e-3};
constexpr Seconds kBetweenInterruptChecks{0.1};
/// How long closing waits for queued work while an exception unwinds.
constexpr Seconds kWaitWhileUnwinding{1};
/// How long closing waits for the other ranks to close, and then for NCCL, before it aborts.
constexpr Seconds kWaitForPeers{2};
constexpr Seconds kWaitForFinalize{20};

class NcclCommunicator final : public DeviceCommunicator {
 public:
  /// Needs a Gpu::Scope.
  NcclCommunicator(const Gpu& gpu, Store& store, int rank, int size, Seconds timeout,
                   const ncclUniqueId& id)
      : DeviceCommunicator(store.members(rank, size), timeout),
        gpu_(gpu),
        monitor_(members(), store, "nccl/monitor"),
        queue_(gpu.launch_queue()),
        stream_(queue_->stream),
        produced_(gpu.make_event()),
        barrier_byte_(gpu.allocate(1, stream_)),
        failure_flag_(gpu),
        session_(gpu, id, rank, size) {
    wait_.emplace(1, timeout, [] { return "the start of NCCL"; });
    Lock lock(mutex_);
    await(lock, [&] { return session_.is_ready(); });
    wait_.reset();
    watchdog_ = std::thread([this] { watch(); });
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): close() reports its failures.
  ~NcclCommunicator() override { close(); }

  std::string_view backend() const override { return "nccl"; }
  void extend_timeout(Seconds extra) override { monitor_.extend_deadline(extra); }

  void throw_if_failed() override {
    members().check_alarm();
    Lock lock(mutex_);
    await(lock, [] { return true; });
    lock.unlock();
    completions_.drop_buffers();
  }

  bool is_aborting() const override { return members().is_dissolved() && !aborted_; }

  bool write_failure_flag(const Buffer& flag, Stream stream) override {
    failure_flag_.write(gpu_, flag, static_cast<cudaStream_t>(stream));
    return true;
  }

 private:
  struct NcclWork final : Work {
    NcclWork(NcclCommunicator& owner, Collective collective)
        : owner(owner), collective(std::move(collective)) {}

    void wait() override {
      Lock lock(owner.mutex_);
      if (!succeeded) owner.await(lock, [&] { return succeeded; });
      lock.unlock();
      owner.completions_.drop_buffers();
    }
    void hasten() override {
      const Lock lock(owner.mutex_);
      owner.attempt([&] { owner.retire(); });
      owner.hastened_until_ = std::max(owner.hastened_until_, collective.sequence);
      owner.changed_.notify_all();
    }
    void order_before(Stream stream) override { owner.order(*this, stream); }

    NcclCommunicator& owner;
    Collective collective;
    OwnedEvent end;  ///< Set once NCCL has queued the work, until the work has ended.
    bool succeeded = false;
  };

  WorkPtr start(Collective collective) override {
    completions_.drop_buffers();
    monitor_.started(collective);
    const auto work = std::make_shared<NcclWork>(*this, std::move(collective));
    const std::lock_guard issuing(queue_->issuing);
    Lock lock(mutex_);
    report_failure();
    pending_.push_back(work);
    attempt([&] { enqueue(work->collective); });
    // Until NCCL is ready the work is not on the stream, and an event would not cover it. That
    // takes long only when NCCL connects to its peers, which it does on first use.
    await(lock, [&] { return session_.is_ready(); });
    attempt([&] {
      if (spare_events_.empty()) spare_events_.push_back(gpu_.make_event());
      record(spare_events_.back(), stream_.get());
      work->end = std::move(spare_events_.back());
      spare_events_.pop_back();
    });
    report_failure();
    return work;
  }

  void enqueue(const Collective& collective) {
    for (const Stream producer : collective.buffer.producers) {
      record(produced_, static_cast<cudaStream_t>(producer));
      make_wait(stream_.get(), produced_);
    }
    // An empty collective still meets the other ranks, as it does on the other backends.
    if (collective.buffer.count == 0) {
      session_.enqueue({}, {barrier_byte_.get(), 1, DataType::UInt8}, stream_.get());
    } else {
      session_.enqueue(collective, collective.buffer, stream_.get());
    }
  }

  void order(const NcclWork& work, Stream stream) {
    const Lock lock(mutex_);
    if (work.succeeded) return;
    attempt([&] { make_wait(static_cast<cudaStream_t>(stream), work.end); });
    report_failure();
  }

  void record(const OwnedEvent& event, cudaStream_t stream) const {
    gpu_.check(gpu_.api().event_record(event.get(), stream), "record an event");
  }

  void make_wait(cudaStream_t stream, const OwnedEvent& event) const {
    gpu_.check(gpu_.api().stream_wait_event(stream, event.get()), "make a stream wait");
  }

  /// Runs `action` unless something has failed, and keeps what it throws as the failure.
  template <typename Action>
  void attempt(const Action& action) {
    if (failure_) return;
    if (!wait_ && !pending_.empty()) wait_.emplace(pending_.front()->collective, timeout());
    try {
      try {
        const Gpu::Scope scope(gpu_);
        action();
      } catch (const VendorError& error) {
        monitor_.explain(
            wait_.value_or(Monitor::Wait(0, timeout(), [] { return "no collective"; })),
            error.what());
      }
    } catch (...) {
      fail(std::current_exception());
    }
  }

  void fail(const std::exception_ptr& failure) {
    if (failure_) return;
    failure_ = failure;
    failure_flag_.raise();
    monitor_.announce_failure(failure);
    end_pending(failure);
    changed_.notify_all();
  }

  /// They keep their buffers, which the GPU may still touch.
  void end_pending(const std::exception_ptr& failure) {
    for (const auto& work : pending_) completions_.end(*work, nullptr, failure);
  }

  void report_failure() {
    if (!failure_) return;
    noticed_ = true;
    std::rethrow_exception(failure_);
  }

  /// Lets go of the collectives that have ended.
  void retire() {
    while (!pending_.empty()) {
      NcclWork& work = *pending_.front();
      if (!wait_) wait_.emplace(work.collective, timeout());
      const bool over = work.end && gpu_.has_happened(work.end);
      session_.is_ready();  // After the event, because an error also makes a kernel end.
      if (!over) return;
      monitor_.ended(work.collective);
      spare_events_.push_back(std::move(work.end));
      work.succeeded = true;
      completions_.end(work, std::move(work.collective.buffer.owner));
      wait_.reset();
      pending_.pop_front();
    }
  }

  void check_peers() {
    members().check_alarm();
    monitor_.check_agreement();
    if (wait_) monitor_.check(*wait_);
  }

  /// Polls until `is_over`, and throws any failure. The lock is free between polls.
  template <typename Condition>
  void await(Lock& lock, const Condition& is_over) {
    const Stopwatch stopwatch;
    for (Stopwatch unchecked;;) {
      bool over = false;
      attempt([&] {
        retire();
        over = is_over();
        over ? monitor_.check_agreement() : check_peers();
      });
      report_failure();
      if (over) return;
      ++waiters_;
      lock.unlock();
      std::exception_ptr interruption;
      try {
        stopwatch.pause(kLongestPause);
        if (unchecked.waited() > kBetweenInterruptChecks) {
          unchecked = {};
          check_interrupt();
        }
      } catch (...) {
        interruption = std::current_exception();
      }
      lock.lock();
      --waiters_;
      if (interruption) fail(interruption);
    }
  }

  /// The program may be blocked on the GPU, behind a kernel that only an abort will end.
  void watch() {
    Lock lock(mutex_);
    while (!failure_ && !closing_) {
      if (!pending_.empty() || members().is_dissolved()) {
        attempt([&] {
          retire();
          check_peers();
        });
      }
      lock.unlock();
      completions_.run_continuations();
      lock.lock();
      const bool hurry =
          !pending_.empty() && pending_.front()->collective.sequence <= hastened_until_;
      if (!failure_ && !closing_) changed_.wait_for(lock, hurry ? kLongestPause : kWatchdogTick);
    }
    if (!failure_) return;
    // Before the abort, which lets a host that is blocked on the GPU read what is void.
    if (waiters_ == 0) print_failure_if_unnoticed();
    lock.unlock();  // Nobody else enters NCCL after a failure.
    gpu_.api().set_device(gpu_.index());
    session_.abort();
    aborted_ = true;
    completions_.run_continuations();
  }

  void print_failure_if_unnoticed() {
    try {
      // The launcher has said why it dissolved the group, and the program's next call throws.
      if (!noticed_ && !members().is_dissolved()) report_failure();
    } catch (const std::exception& error) {
      warn(concat("NCCL was aborted, so the latest results on the GPU are void: ", error.what()));
    }
  }

  void close() {
    const bool unwinding = std::uncaught_exceptions() > 0;
    Lock lock(mutex_);
    // The last step is usually still queued. The watchdog keeps its deadline.
    for (const Stopwatch stopwatch; !pending_.empty() && !failure_;) {
      if (unwinding && stopwatch.waited() > kWaitWhileUnwinding) break;
      attempt([&] { retire(); });
      changed_.wait_for(lock, kLongestPause, [&] { return pending_.empty(); });
    }
    closing_ = true;
    changed_.notify_all();
    lock.unlock();
    watchdog_.join();

    // Finalizing waits for peers, so it is safe only once they are known to be doing the same.
    const bool orderly = monitor_.leave(unwinding || failure_ ? Seconds(0) : kWaitForPeers);
    lock.lock();
    attempt([&] {
      monitor_.check_agreement();
      if (orderly && pending_.empty()) session_.finalize(kWaitForFinalize);
    });
    if (!pending_.empty()) failure_flag_.raise();
    session_.abort();
    print_failure_if_unnoticed();
    end_pending(std::make_exception_ptr(Error("the group was closed")));
    lock.unlock();
    completions_.run_continuations();
  }

  Gpu gpu_;
  Monitor monitor_;
  std::shared_ptr<LaunchQueue> queue_;
  OwnedStream stream_;
  OwnedEvent produced_;  ///< One serves all: a stream waits for what the event held at the time.
  std::shared_ptr<void> barrier_byte_;
  FailureFlag failure_flag_;
  Completions completions_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<NcclWork>>
      pending_;  ///< After a failure they stay, and keep their buffers.
  std::vector<OwnedEvent> spare_events_;
  std::optional<Monitor::Wait> wait_;  ///< For the first of those pending.
  Session session_;
  std::exception_ptr failure_;
  std::uint64_t hastened_until_ = 0;  ///< The last collective that is being polled or continued.
  int waiters_ = 0;
  bool noticed_ = false;
  bool closing_ = false;
  std::atomic<bool> aborted_ = false;
  std::thread watchdog_;
};

}  // namespace

std::shared_ptr<DeviceCommunicator> connect(const Gpu& gpu, Store& store, int rank, int size,
                                            Seconds timeout) {
  const Gpu::Scope scope(gpu);
  const ncclUniqueId id = checking_setup([&] { return agree_on_id(gpu, store, rank, size); });
  return std::make_shared<NcclCommunicator>(gpu, store, rank, size, timeout, id);
}

}  // namespace allstep::detail::nccl
