// Joins the device to the NCCL backend, through the emulator.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime/bootstrap/cuda/nccl_plugin.h"
#include "tests/collectives/emulator/emulator.h"
#include "tests/standin/device.h"
#include "tests/standin/launch.h"

namespace allstep::standin {
namespace {

/// A GPU may take any time over a collective. So one is reported to have ended only after this many
/// more queries, and a stream that fails to wait for it is caught however fast it really was.
constexpr int kQueriesUntilEnded = 24;
/// A thread that asks so often, without a launch or a pause, is waiting.
constexpr int kPollsOfAWait = 12;
constexpr std::chrono::milliseconds kPauseBetweenWaits{80};

/// The emulator, with the device's memory and streams.
class Driver final : public test::Emulator {
 public:
  Driver() : Emulator({.gpus = 1, .memory = device().memory.all_on_host()}) {}

  cudaStream_t handle_of(int number) {
    const std::lock_guard lock(mutex_);
    cudaStream_t& handle = handles_[number];
    if (handle == nullptr) {
      Emulator::stream_create(&handle, cudaStreamNonBlocking, 0);
      numbers_[handle] = number;
    }
    return handle;
  }

  cudaError_t get_pci_bus_id(char* text, int length, int /*device*/) override {
    std::snprintf(text, length, "%08X:00:00.0", ::getpid());
    return cudaSuccess;
  }

  cudaError_t stream_create(cudaStream_t* stream, unsigned flags, int priority) override {
    const cudaError_t result = Emulator::stream_create(stream, flags, priority);
    const std::lock_guard lock(mutex_);
    numbers_[*stream] = device().streams.add();
    return result;
  }

  cudaError_t event_record(cudaEvent_t event, cudaStream_t stream) override {
    const int number = number_of(stream);
    Moment moment = device().streams.now(number);
    if (!moment.has_passed()) stream->push([moment] { moment.await(); });
    const cudaError_t result = Emulator::event_record(event, stream);
    if (number > Streams::kPooled) {
      moment.collectives = {event->mark};
      device().streams.make_wait(number, moment);
    }
    const std::lock_guard lock(mutex_);
    events_[event] = {std::move(moment), queries_ + kQueriesUntilEnded};
    return result;
  }

  cudaError_t stream_wait_event(cudaStream_t stream, cudaEvent_t event) override {
    const int number = number_of(stream);
    device().streams.make_wait(number, recorded(event).moment);
    return number > Streams::kPooled ? Emulator::stream_wait_event(stream, event) : cudaSuccess;
  }

  cudaError_t event_query(cudaEvent_t event) override {
    if (capture_mode() != cudaStreamCaptureModeRelaxed && device().capture.forbids_call()) {
      return cudaErrorStreamCaptureUnsupported;
    }
    const auto [moment, due] = recorded(event);
    const bool known = ++queries_ >= due || device().streams.host_has_seen({}).covers(moment.clock);
    // Only a query that would fail counts towards a wait: a backlog of collectives that have ended
    // is retired with any number of queries in a row.
    const bool has_ended = known && moment.has_passed();
    if (!has_ended && !(is_waiting() && moment.has_passed())) return cudaErrorNotReady;
    device().host_has_seen(moment);
    return cudaSuccess;
  }

  cudaError_t event_destroy(cudaEvent_t event) override {
    const std::lock_guard lock(mutex_);
    events_.erase(event);
    return Emulator::event_destroy(event);
  }

  cudaError_t memcpy_async(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind,
                           cudaStream_t stream) override {
    if (!device().memory.holds(target))
      return Emulator::memcpy_async(target, source, bytes, kind, stream);
    const Launch launch("cudaMemcpyAsync", number_of(stream));
    const auto race = device().memory.touch(target, bytes, /*writes=*/true, launch.toucher());
    TORCH_CHECK(!race, *race);
    std::memcpy(device().memory.on_host(target), source, bytes);
    return cudaSuccess;
  }

  /// Not counted as a host wait: freeing NCCL's memory does it, whenever Python collects the owner.
  cudaError_t device_synchronize() override {
    if (device().capture.forbids_call()) return cudaErrorStreamCaptureUnsupported;
    const Moment moment = device().streams.now();
    moment.await();
    device().host_has_seen(moment);
    return cudaSuccess;
  }

  ncclResult_t mem_alloc(void** memory, std::size_t bytes) override {
    *memory = device().memory.allocate(bytes, Memory::kNoStream);
    return *memory != nullptr ? ncclSuccess : ncclUnhandledCudaError;
  }

  ncclResult_t mem_free(void* memory) override {
    TORCH_CHECK(may_free(device().memory.on_host(memory)), "registered memory was freed");
    device().memory.release(memory);
    return ncclSuccess;
  }

  ncclResult_t comm_register(ncclComm_t comm, void* memory, std::size_t bytes,
                             void** handle) override {
    return Emulator::comm_register(comm, device().memory.on_host(memory), bytes, handle);
  }

  using Emulator::error_string;
  const char* error_string(cudaError_t error) override {
    return error == cudaErrorStreamCaptureUnsupported
               ? "operation not permitted when stream is capturing"
               : Emulator::error_string(error);
  }

  const char* last_error() override {
    std::string& text = own_error();
    if (text.empty() && !record().violations.empty()) text = record().violations.back();
    return text.c_str();
  }

 private:
  struct Recorded {
    Moment moment;
    std::int64_t due = 0;
  };

  static std::string& own_error() {
    thread_local std::string text;
    return text;
  }

  /// Counts a host wait when the calling thread turns out to be in one.
  static bool is_waiting() {
    thread_local std::chrono::steady_clock::time_point last_poll;
    ThreadState& thread = this_thread();
    const auto now = std::chrono::steady_clock::now();
    if (now - std::exchange(last_poll, now) > kPauseBetweenWaits) thread.polls = 0;
    if (thread.launches && ++thread.polls == kPollsOfAWait) ++device().host_waits;
    return thread.polls >= kPollsOfAWait;
  }

  ncclResult_t launch(test::Kernel kernel, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                      cudaStream_t stream) override {
    this_thread().launches = true;
    this_thread().polls = 0;
    const int number = number_of(stream);
    const Toucher toucher{"a collective", number, device().streams.launch(number).clock};
    Memory& memory = device().memory;
    if (memory.holds(kernel.send) && memory.holds(kernel.receive)) {
      const auto [sent, received] = bytes_of(kernel, type, comm);
      auto race = memory.touch(kernel.send, sent, /*writes=*/false, toucher);
      if (!race) race = memory.touch(kernel.receive, received, /*writes=*/true, toucher);
      own_error() = race.value_or("");
      if (race) return ncclInvalidUsage;
      kernel.send = memory.on_host(kernel.send);
      kernel.receive = memory.on_host(kernel.receive);
    }
    return Emulator::launch(kernel, type, op, comm, stream);
  }

  int number_of(cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    return numbers_.at(stream);
  }

  Recorded recorded(cudaEvent_t event) {
    const std::lock_guard lock(mutex_);
    return events_[event];
  }

  std::mutex mutex_;
  std::map<int, cudaStream_t> handles_;
  std::map<cudaStream_t, int> numbers_;
  std::map<cudaEvent_t, Recorded> events_;
  std::atomic<std::int64_t> queries_ = 0;
};

class StandinOrdering final : public detail::DeviceStreamSync {
 public:
  explicit StandinOrdering(Driver& driver) : driver_(driver) {}

  detail::Stream current_stream() const override { return driver_.handle_of(this_thread().stream); }
  bool capturing() const override { return device().capture.is_on(this_thread().stream); }
  bool has_graphs() const override { return device().graphs > 0; }

 private:
  Driver& driver_;
};

class StandinPlugin final : public detail::NcclPlugin {
 public:
  StandinPlugin() : NcclPlugin(std::make_shared<Driver>(), kType) { register_cpu_kernels(); }

  std::vector<std::pair<std::string, std::string>> describe() const override {
    return {{"NCCL", "emulated"}, {"GPU 0", "a stand-in"}};
  }

  Driver& driver() const { return static_cast<Driver&>(*api()); }

 private:
  std::shared_ptr<const detail::StreamSync> stream_sync(c10::Device /*device*/) const override {
    return std::make_shared<StandinOrdering>(driver());
  }
};

}  // namespace
}  // namespace allstep::standin

/// How many collectives have run on registered memory.
extern "C" std::int64_t allstep_standin_registered_collectives() {
  const auto record =
      static_cast<allstep::standin::StandinPlugin*>(allstep_device_plugin())->driver().record();
  return std::ranges::count_if(record.launches, [](auto& it) { return it.kernel.registered; });
}

allstep::detail::DevicePlugin* allstep_device_plugin() {
  static auto* const plugin = new allstep::standin::StandinPlugin;
  return plugin;
}
