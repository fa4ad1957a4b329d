#include "collectives/nccl/communicator.h"

#include <mutex>

#include "collectives/nccl/registered_memory.h"
#include "collectives/nccl/watchdog.h"
#include "collectives/setup_error.h"

namespace allstep::detail::nccl {
namespace {

thread_local bool is_issuing = false;

/// Marks a thread that holds the launch queue, in whose wait a signal handler may run.
struct Issuing {
  Issuing() { is_issuing = true; }
  Issuing(const Issuing&) = delete;
  Issuing& operator=(const Issuing&) = delete;
  ~Issuing() { is_issuing = false; }
};

/// Hands collectives and memory to NCCL. Its Watchdog sees them to their end.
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
        session_(gpu, id, rank, size),
        watchdog_(*this, gpu_, monitor_, failure_flag_, session_) {}

  // NOLINTNEXTLINE(bugprone-exception-escape): close() reports its failures.
  ~NcclCommunicator() override {
    watchdog_.close([this] { memory_->close(); });
  }

  void await_start() { watchdog_.await_start(); }

  std::string_view backend() const override { return "nccl"; }
  void extend_timeout(Seconds extra) override { monitor_.extend_deadline(extra); }

  void throw_if_failed() override {
    members().check_alarm();
    watchdog_.serve_caller([&] { watchdog_.await([] { return true; }); });
  }

  bool is_aborting() const override { return members().is_dissolved() && !watchdog_.has_aborted(); }

  bool write_failure_flag(const Buffer& flag, Stream stream) override {
    failure_flag_.write(gpu_, flag, static_cast<cudaStream_t>(stream));
    return true;
  }

  Allocation allocate_registered(std::size_t bytes, Stream stream,
                                 const AllAgree& all_agree) override {
    if (size() == 1 || bytes == 0) return {};
    RegisteredMemory::Block block;
    issue([&] { block = memory_->allocate(session_, bytes, stream); });
    std::shared_ptr<void> owner = block.handle != nullptr ? memory_->hand_out(block) : nullptr;
    if (all_agree(owner != nullptr)) return {owner, static_cast<std::byte*>(block.data)};
    owner.reset();
    issue([&] { memory_->free_all(session_); });  // The caller needs the room for its fallback.
    return {};
  }

  bool is_registered(const void* address) const override { return memory_->holds(address); }

 private:
  WorkPtr start(Collective collective) override {
    monitor_.started(collective);
    WorkPtr work;
    issue([&] {
      work = watchdog_.launch(std::move(collective), stream_.get(),
                              [this](const Collective& queued) { enqueue(queued); });
    });
    return work;
  }

  void enqueue(const Collective& collective) {
    const auto follow = [&](const std::vector<Stream>& streams) {
      for (const Stream stream : streams) {
        gpu_.record(produced_, static_cast<cudaStream_t>(stream));
        gpu_.make_wait(stream_.get(), produced_);
      }
    };
    memory_->free_unused(session_, watchdog_.ended());
    follow(collective.buffer.producers);
    // A producer is where the program computes now, and so where it may have used a dropped block.
    if (!collective.buffer.producers.empty()) follow(memory_->fence(collective.sequence));
    // An empty collective still meets the other ranks, as it does on the other backends.
    if (collective.buffer.count == 0) {
      session_.enqueue({}, {barrier_byte_.get(), 1, DataType::UInt8}, stream_.get());
    } else {
      session_.enqueue(collective, collective.buffer, stream_.get());
    }
  }

  /// Runs an action that needs NCCL to be ready for a new call.
  void issue(const std::function<void()>& action) {
    watchdog_.serve_caller([&] {
      if (is_issuing)
        throw Error("a signal handler has called a collective while NCCL was connecting its ranks");
      const std::lock_guard issuing(queue_->issuing);
      const Issuing mark;
      action();
    });
  }

  Gpu gpu_;
  Monitor monitor_;
  std::shared_ptr<LaunchQueue> queue_;
  OwnedStream stream_;
  OwnedEvent produced_;  ///< One serves all: a stream waits for what the event held at the time.
  std::shared_ptr<void> barrier_byte_;
  FailureFlag failure_flag_;
  std::shared_ptr<RegisteredMemory> memory_ = std::make_shared<RegisteredMemory>(gpu_);
  Session session_;
  Watchdog watchdog_;
};

}  // namespace

std::shared_ptr<DeviceCommunicator> connect(const Gpu& gpu, Store& store, int rank, int size,
                                            Seconds timeout) {
  const Gpu::Scope scope(gpu);
  const ncclUniqueId id = checking_setup([&] { return agree_on_id(gpu, store, rank, size); });
  auto communicator = std::make_shared<NcclCommunicator>(gpu, store, rank, size, timeout, id);
  communicator->await_start();
  return communicator;
}

}  // namespace allstep::detail::nccl
