#include "collectives/nccl/communicator.h"

#include <deque>

#include "collectives/diagnosis.h"
#include "collectives/monitor/monitor.h"
#include "collectives/nccl/session.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail::nccl {
namespace {

using Lock = std::unique_lock<std::mutex>;

constexpr Seconds kWatchdogTick{0.02};
constexpr Seconds kLongestPause{1e-3};
constexpr Seconds kBetweenInterruptChecks{0.1};
/// How long a failure may go unnoticed by the program before the watchdog prints it.
constexpr Seconds kUnnoticed{1};
/// How long closing waits for the other ranks to close, and then for NCCL, before it aborts.
constexpr Seconds kWaitForPeers{2};
constexpr Seconds kWaitForFinalize{20};

class NcclCommunicator final : public DeviceCommunicator {
 public:
  /// Needs a Gpu::Scope.
  NcclCommunicator(const Gpu& gpu, Store& store, int rank, int size, Seconds timeout,
                   const ncclUniqueId& id)
      : DeviceCommunicator(rank, size, timeout),
        gpu_(gpu),
        monitor_(*this, store, "nccl/monitor"),
        stream_(gpu.make_stream()),
        produced_(gpu.make_event()),
        barrier_byte_(gpu.allocate(1, stream_)),
        session_(gpu, id, rank, size) {
    wait_.emplace(1, [] { return "the start of NCCL"; });
    Lock lock(mutex_);
    await(lock, [&] { return session_.is_ready(); });
    wait_.reset();
    watchdog_ = std::thread([this] { watch(); });
  }

  ~NcclCommunicator()
      override {  // NOLINT(bugprone-exception-escape): close() reports its failures.
    close();
  }

  std::string_view backend() const override { return "nccl"; }
  void extend_timeout(Seconds extra) override { monitor_.excuse(extra); }

  void throw_if_failed() override {
    Lock lock(mutex_);
    await(lock, [] { return true; });
  }

 private:
  struct Job final : Work {
    Job(NcclCommunicator& owner, Collective collective)
        : owner(owner), collective(std::move(collective)) {}

    void wait() override {
      Lock lock(owner.mutex_);
      if (!ended) owner.await(lock, [&] { return ended; });
    }
    void order_before(Stream stream) override { owner.order(*this, stream); }

    NcclCommunicator& owner;
    Collective collective;
    OwnedEvent end;  ///< Set once NCCL has queued the work, until the work has ended.
    bool ended = false;
  };

  WorkPtr start(Collective collective) override {
    monitor_.started(collective);
    const auto job = std::make_shared<Job>(*this, std::move(collective));
    Lock lock(mutex_);
    jobs_.push_back(job);
    attempt([&] { enqueue(job->collective); });
    // Until NCCL is ready the work is not on the stream, and an event would not cover it. That
    // takes long only when NCCL connects to its peers, which it does on first use.
    await(lock, [&] { return session_.is_ready(); });
    attempt([&] {
      if (spare_events_.empty()) spare_events_.push_back(gpu_.make_event());
      record(spare_events_.back(), stream_.get());
      job->end = std::move(spare_events_.back());
      spare_events_.pop_back();
    });
    report_failure();
    return job;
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

  void order(const Job& job, Stream stream) {
    const Lock lock(mutex_);
    if (job.ended) return;
    attempt([&] { make_wait(static_cast<cudaStream_t>(stream), job.end); });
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
    if (!wait_ && !jobs_.empty()) wait_.emplace(jobs_.front()->collective);
    try {
      try {
        const Gpu::Scope scope(gpu_);
        action();
      } catch (const VendorError& error) {
        monitor_.explain(wait_.value_or(Monitor::Wait(0, [] { return "no collective"; })),
                         error.what());
      }
    } catch (...) {
      fail(std::current_exception());
    }
  }

  void fail(const std::exception_ptr& failure) {
    if (failure_) return;
    failure_ = failure;
    monitor_.give_up(failure);
    changed_.notify_all();
  }

  void report_failure() {
    if (!failure_) return;
    noticed_ = true;
    std::rethrow_exception(failure_);
  }

  /// Lets go of the collectives that have ended, and of their buffers.
  void retire() {
    while (!jobs_.empty()) {
      Job& job = *jobs_.front();
      if (!wait_) wait_.emplace(job.collective);
      const bool over = job.end && gpu_.has_happened(job.end);
      session_.is_ready();  // After the event, because an error also makes a kernel end.
      if (!over) return;
      monitor_.ended(job.collective);
      spare_events_.push_back(std::move(job.end));
      job.collective.buffer.owner.reset();
      job.ended = true;
      wait_.reset();
      jobs_.pop_front();
    }
  }

  void check_peers() {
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
      if (interruption) fail(interruption);
    }
  }

  /// The program may be blocked on the GPU, behind a kernel that only an abort will end.
  void watch() {
    Lock lock(mutex_);
    const auto is_closing = [&] { return closing_; };
    while (!failure_ && !closing_) {
      if (!jobs_.empty()) {
        attempt([&] {
          retire();
          check_peers();
        });
      }
      changed_.wait_for(lock, kWatchdogTick, [&] { return failure_ || closing_; });
    }
    if (!failure_) return;
    lock.unlock();  // Nobody else enters NCCL after a failure.
    gpu_.api().set_device(gpu_.index());
    session_.abort();
    lock.lock();
    changed_.wait_for(lock, kUnnoticed, is_closing);
    print_failure_if_unnoticed();
  }

  void print_failure_if_unnoticed() {
    try {
      if (!noticed_) report_failure();
    } catch (const std::exception& error) {
      warn(concat("NCCL was aborted, so the latest results on the GPU are void: ", error.what()));
    }
  }

  void close() {
    const bool unwinding = std::uncaught_exceptions() > 0;
    Lock lock(mutex_);
    // The last step is usually still queued. The watchdog keeps its deadline.
    for (const Stopwatch stopwatch; !jobs_.empty() && !failure_;) {
      if (unwinding && stopwatch.waited() > kUnnoticed) break;
      attempt([&] { retire(); });
      changed_.wait_for(lock, kLongestPause, [&] { return jobs_.empty(); });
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
      if (orderly && jobs_.empty()) session_.finalize(kWaitForFinalize);
    });
    session_.abort();
    print_failure_if_unnoticed();
  }

  Gpu gpu_;
  Monitor monitor_;
  OwnedStream stream_;
  OwnedEvent produced_;  ///< One serves all: a stream waits for what the event held at the time.
  std::shared_ptr<void> barrier_byte_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Job>> jobs_;  ///< After a failure they stay, and keep their buffers.
  std::vector<OwnedEvent> spare_events_;
  std::optional<Monitor::Wait> wait_;  ///< For the first of the jobs.
  Session session_;
  std::exception_ptr failure_;
  bool noticed_ = false;
  bool closing_ = false;
  std::thread watchdog_;
};

}  // namespace

std::shared_ptr<DeviceCommunicator> connect(const Gpu& gpu, Store& store, int rank, int size,
                                            Seconds timeout) {
  const Gpu::Scope scope(gpu);
  const ncclUniqueId id = agree_on_id(gpu, store, rank, size);
  return std::make_shared<NcclCommunicator>(gpu, store, rank, size, timeout, id);
}

}  // namespace allstep::detail::nccl
