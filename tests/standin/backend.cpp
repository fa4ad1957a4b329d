// What LibTorch asks of a device apart from operators: memory, streams, events and generators.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <utility>

#include "tests/standin/device.h"
#include "tests/standin/generator.h"
#include "tests/standin/launch.h"

namespace allstep::standin {
namespace {

class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, only_device()};
    void* const address = device().memory.allocate(bytes, this_thread().stream);
    TORCH_CHECK_WITH(OutOfMemoryError, address != nullptr,
                     "stand-in out of memory. Tried to allocate ", bytes, " bytes");
    return {address, address, [](void* own) { device().memory.release(own); }, only_device()};
  }

  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    const Launch launch("aten::copy_");
    std::memcpy(device().memory.on_host(target), device().memory.on_host(source), bytes);
  }
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    void* const address = device().pinned.allocate(bytes);
    return {address, address, [](void* own) { device().pinned.release(own); }, at::kCPU};
  }

  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return only_device(); }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return only_device(); }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  c10::Stream getStream(c10::Device /*device*/) const override {
    return stream_of(this_thread().stream);
  }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return stream_of(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool /*urgent*/) const override {
    return stream_of(device().streams.from_pool());
  }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream_of(device().streams.from_pool());
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_of(std::exchange(this_thread().stream, number_of(stream)));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return device().query(device().streams.now(number_of(stream)));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    device().wait_for(device().streams.now(number_of(stream)));
  }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    device().wait_for(device().streams.now());
  }
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return device().capture.is_on(number_of(stream));
  }
#endif
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device().memory.record_stream(data.get(), number_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = {device().streams.now(number_of(stream)),
                                    std::chrono::steady_clock::now(),
                                    flag == c10::EventFlag::BACKEND_DEFAULT};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) device().streams.make_wait(number_of(stream), event_at(event).moment);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || device().query(event_at(event).moment);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) device().wait_for(event_at(event).moment);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(event_at(start).timed && event_at(end).timed,
                "Both events must be created with timing enabled");
    return std::chrono::duration<double, std::milli>(event_at(end).time - event_at(start).time)
        .count();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

 private:
  struct Event {
    Moment moment;
    std::chrono::steady_clock::time_point time;
    bool timed = false;
  };

  static const Event& event_at(void* event) { return *static_cast<Event*>(event); }
  static int number_of(const c10::Stream& stream) { return static_cast<int>(stream.id()); }
  static c10::Stream stream_of(int number) {
    return c10::Stream(c10::Stream::UNSAFE, only_device(), number);
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  at::Device getDeviceFromPtr(void* /*data*/) const override { return only_device(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override {
    return make_generator();
  }

  bool isPinnedPtr(const void* data) const override { return device().pinned.holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    grow_storage(storage, bytes);
    storage.set_nbytes(bytes);
  }

 private:
  c10::Allocator* pinned_ = new PinnedAllocator;
};

struct sigaction earlier_fault_action;

/// Says what happened, and lets the fault happen again under the handler that was there before.
void on_fault(int signal, siginfo_t* fault, void* /*context*/) {
  constexpr std::string_view kMessage = "the host touched memory of the stand-in device\n";
  if (device().memory.holds(fault->si_addr)) {
    [[maybe_unused]] const auto written = ::write(STDERR_FILENO, kMessage.data(), kMessage.size());
  }
  ::sigaction(signal, &earlier_fault_action, nullptr);
  if (fault->si_code <= 0) ::raise(signal);  // One that was sent does not come again by itself.
}

// Autograd counts the devices once, at its first use, so this cannot wait for a Group.
[[gnu::constructor]] void register_device() {
  device();
  c10::register_privateuse1_backend("standin");
  c10::SetAllocator(kType, new DeviceAllocator);
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  struct sigaction action{};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGSEGV, &action, &earlier_fault_action);
}

}  // namespace
}  // namespace allstep::standin
