#include <algorithm>
#include <cstdio>
#include <cstring>

#include "tests/collectives/emulator/emulator.h"

namespace allstep::test {

Emulator::Record Emulator::record() const {
  const std::lock_guard lock(mutex_);
  return record_;
}

int& Emulator::current_device() { return devices_[std::this_thread::get_id()]; }

CUstream_st& Emulator::resolve(cudaStream_t stream) {
  if (stream != nullptr) return *stream;
  return default_streams_.try_emplace(current_device(), current_device(), 0, 0).first->second;
}

bool Emulator::is_device_memory(const void* memory, std::size_t bytes) const {
  const auto* begin = static_cast<const std::byte*>(memory);
  auto block = blocks_.upper_bound(begin);
  if (block == blocks_.begin()) return false;
  --block;
  return begin + bytes <= block->first + block->second;
}

void Emulator::begin_capture() {
  const std::lock_guard lock(mutex_);
  capturing_thread_ = std::this_thread::get_id();
}

cudaError_t Emulator::end_capture() {
  const std::lock_guard lock(mutex_);
  capturing_thread_.reset();
  return std::exchange(capture_is_spoilt_, false) ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t Emulator::exchange_capture_mode(cudaStreamCaptureMode* mode) {
  const std::lock_guard lock(mutex_);
  std::swap(*mode, capture_modes_[std::this_thread::get_id()]);
  return cudaSuccess;
}

cudaStreamCaptureMode Emulator::capture_mode() {
  const std::lock_guard lock(mutex_);
  return capture_modes_[std::this_thread::get_id()];
}

bool Emulator::spoils_capture() {
  if (!capturing_thread_) return false;
  const std::thread::id caller = std::this_thread::get_id();
  const cudaStreamCaptureMode mode = capture_modes_[caller];
  const bool forbidden = mode == cudaStreamCaptureModeGlobal ||
                         (mode == cudaStreamCaptureModeThreadLocal && caller == capturing_thread_);
  capture_is_spoilt_ = capture_is_spoilt_ || forbidden;
  return forbidden;
}

void Emulator::await_room(cudaStream_t stream) {
  std::unique_lock lock(mutex_);
  CUstream_st& queue = resolve(stream);
  lock.unlock();
  const std::lock_guard driver(driver_);
  queue.await_room(options_.launch_queue);
}

bool Emulator::is_pinned(const void* memory) const {
  return std::ranges::any_of(pinned_, [&](const std::vector<std::byte>& block) {
    return memory >= block.data() && memory < block.data() + block.size();
  });
}

const char* Emulator::error_string(cudaError_t error) {
  return error == cudaErrorInsufficientDriver ? "emulated lack of a driver" : "emulated CUDA error";
}

cudaError_t Emulator::get_device_count(int* count) {
  *count = options_.gpus;
  if (options_.driver_error != cudaSuccess) return options_.driver_error;
  return options_.gpus == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t Emulator::get_device(int* device) {
  const std::lock_guard lock(mutex_);
  *device = current_device();
  return cudaSuccess;
}

cudaError_t Emulator::set_device(int device) {
  const std::lock_guard lock(mutex_);
  if (device < 0 || device >= options_.gpus) return refuse(cudaErrorInvalidDevice, "no such GPU");
  current_device() = device;
  return cudaSuccess;
}

cudaError_t Emulator::get_pci_bus_id(char* text, int length, int device) {
  std::snprintf(text, length, "0000:%02X:00.0", device + 1);
  return cudaSuccess;
}

cudaError_t Emulator::device_synchronize() {
  std::unique_lock lock(mutex_);
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  ++record_.synchronizations;
  std::vector marks{resolve(nullptr).mark()};
  for (CUstream_st* stream : streams_) marks.push_back(stream->mark());
  lock.unlock();
  for (const auto& mark : marks) mark.wait();
  return cudaSuccess;
}

cudaError_t Emulator::stream_priority_range(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t Emulator::stream_create(cudaStream_t* stream, unsigned flags, int priority) {
  const std::lock_guard lock(mutex_);
  *stream = new CUstream_st(current_device(), flags, priority);
  streams_.insert(*stream);
  return cudaSuccess;
}

cudaError_t Emulator::stream_wait_event(cudaStream_t stream, cudaEvent_t event) {
  await_room(stream);
  const std::lock_guard lock(mutex_);
  if (event == nullptr) return refuse(cudaErrorInvalidResourceHandle, "a wait for a null event");
  if (++waits_ == options_.forgotten_wait || !event->mark.valid()) return cudaSuccess;
  waited_for_[&resolve(stream)].insert(event->stream);
  resolve(stream).push([mark = event->mark] { mark.wait(); });
  return cudaSuccess;
}

cudaError_t Emulator::stream_synchronize(cudaStream_t stream) {
  std::unique_lock lock(mutex_);
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  ++record_.synchronizations;
  const auto mark = resolve(stream).mark();
  lock.unlock();
  mark.wait();
  return cudaSuccess;
}

cudaError_t Emulator::stream_destroy(cudaStream_t stream) {
  std::unique_lock lock(mutex_);
  streams_.erase(stream);
  lock.unlock();
  delete stream;
  return cudaSuccess;
}

cudaError_t Emulator::event_create(cudaEvent_t* event, unsigned /*flags*/) {
  const std::lock_guard lock(mutex_);
  ++record_.live_events;
  *event = new CUevent_st{current_device()};
  return cudaSuccess;
}

cudaError_t Emulator::event_record(cudaEvent_t event, cudaStream_t stream) {
  await_room(stream);
  const std::lock_guard lock(mutex_);
  if (event->device != resolve(stream).device) {
    return refuse(cudaErrorInvalidResourceHandle, "an event recorded on another GPU's stream");
  }
  event->mark = resolve(stream).mark();
  event->stream = &resolve(stream);
  return cudaSuccess;
}

cudaError_t Emulator::event_query(cudaEvent_t event) {
  const std::lock_guard driver(driver_);
  const std::lock_guard lock(mutex_);
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  const bool pending = event->mark.valid() &&
                       event->mark.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  return pending ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t Emulator::event_destroy(cudaEvent_t event) {
  const std::lock_guard lock(mutex_);
  --record_.live_events;
  delete event;
  return cudaSuccess;
}

cudaError_t Emulator::host_alloc(void** memory, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  *memory = pinned_.emplace_back(bytes, std::byte{0xAB}).data();
  return cudaSuccess;
}

cudaError_t Emulator::malloc_async(void** memory, std::size_t bytes, cudaStream_t /*stream*/) {
  auto* block = new std::byte[bytes];
  std::memset(block, 0xAB, bytes);
  const std::lock_guard lock(mutex_);
  blocks_[block] = bytes;
  record_.live_bytes += bytes;
  *memory = block;
  return cudaSuccess;
}

cudaError_t Emulator::free_async(void* memory, cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  const auto block = blocks_.extract(static_cast<const std::byte*>(memory));
  if (!block) return refuse(cudaErrorInvalidValue, "memory freed that was not allocated");
  record_.live_bytes -= block.mapped();
  resolve(stream).push([data = block.key()] { delete[] data; });
  return cudaSuccess;
}

// CUDA reads pageable host memory before the call returns, and blocks in order to write it. It
// reads pinned memory when the copy's turn comes.
cudaError_t Emulator::memcpy_async(void* target, const void* source, std::size_t bytes,
                                   cudaMemcpyKind kind, cudaStream_t stream) {
  std::unique_lock lock(mutex_);
  const bool upwards = kind == cudaMemcpyHostToDevice;
  if (!is_device_memory(upwards ? target : source, bytes)) {
    return refuse(cudaErrorInvalidValue, "a copy whose device side is not device memory");
  }
  if (upwards && is_pinned(source)) {
    resolve(stream).push([=] {
      for (std::size_t at = 0; at < bytes; ++at) {
        static_cast<char*>(target)[at] =
            __atomic_load_n(static_cast<const char*>(source) + at, __ATOMIC_ACQUIRE);
      }
    });
    return cudaSuccess;
  }
  if (upwards) {
    const auto held = std::make_shared<std::string>(static_cast<const char*>(source), bytes);
    resolve(stream).push([=] { std::memcpy(target, held->data(), bytes); });
    return cudaSuccess;
  }
  resolve(stream).push([=] { std::memcpy(target, source, bytes); });
  lock.unlock();
  return stream_synchronize(stream);
}

}  // namespace allstep::test
