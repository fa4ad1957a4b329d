#include "collectives/nccl/gpu.h"

#include <array>
#include <cstdlib>

#include "common/text.h"

namespace allstep::detail::nccl {
namespace {

constexpr const char* kUseCpus = "or run on CPUs, with the device cpu and the backend auto";

}  // namespace

Gpu Gpu::for_local_rank(std::shared_ptr<Api> api, int local_rank) {
  int count = 0;
  const cudaError_t error = api->get_device_count(&count);
  if (error == cudaSuccess && count > 0) return {std::move(api), local_rank % count};
  if (error == cudaSuccess || error == cudaErrorNoDevice) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    throw Error(concat("CUDA was asked for, but no GPU is visible; ",
                       visible != nullptr ? concat("change CUDA_VISIBLE_DEVICES=", visible)
                                          : "see that nvidia-smi lists one",
                       ", ", kUseCpus));
  }
  throw Error(concat("CUDA was asked for, but there is no working NVIDIA driver (",
                     api->error_string(error), "); install one for CUDA ", CUDART_VERSION / 1000,
                     " or later (a container needs --gpus), ", kUseCpus));
}

Gpu::Scope::Scope(const Gpu& gpu) : gpu_(gpu) {
  gpu.check(gpu.api().get_device(&before_), "tell the current GPU");
  if (before_ != gpu.index()) gpu.check(gpu.api().set_device(gpu.index()), "select the GPU");
  gpu.check(gpu.api().exchange_capture_mode(&capture_mode_), "set the capture mode");
}

Gpu::Scope::~Scope() {
  gpu_.api().exchange_capture_mode(&capture_mode_);
  // A thread that never chose is said to be on GPU 0, and going there would cost a whole context.
  if (before_ != gpu_.index() && before_ != 0) gpu_.api().set_device(before_);
}

std::string Gpu::pci_address() const {
  std::array<char, 32> text{};
  check(api_->get_pci_bus_id(text.data(), text.size(), index_), "tell the GPU's address");
  return text.data();
}

std::string Gpu::nccl_version() const {
  int code = 0;
  check(api_->get_version(&code), "tell its version");
  return concat(code / 10000, '.', code / 100 % 100, '.', code % 100);
}

void Gpu::check(cudaError_t error, const char* action) const {
  if (error == cudaSuccess) return;
  throw VendorError(concat("CUDA cannot ", action, " (", api_->error_string(error), ')'));
}

void Gpu::check(ncclResult_t result, const char* action) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string_view detail = api_->last_error();
  throw VendorError(concat("NCCL cannot ", action, " (", api_->error_string(result),
                           detail.empty() ? "" : ": ", detail, ')'));
}

OwnedStream Gpu::make_stream() const {
  int least = 0;
  int greatest = 0;
  check(api_->stream_priority_range(&least, &greatest), "tell its stream priorities");
  cudaStream_t stream = nullptr;
  check(api_->stream_create(&stream, cudaStreamNonBlocking, greatest), "create a stream");
  return {stream, [api = api_](cudaStream_t owned) { api->stream_destroy(owned); }};
}

std::shared_ptr<LaunchQueue> Gpu::launch_queue() const {
  const std::lock_guard lock(api_->launch_queues_mutex_);
  std::shared_ptr<LaunchQueue> queue = api_->launch_queues_[index_].lock();
  if (!queue) {
    queue = std::make_shared<LaunchQueue>();
    queue->stream = make_stream();
    api_->launch_queues_[index_] = queue;
  }
  return queue;
}

OwnedEvent Gpu::make_event() const {
  cudaEvent_t event = nullptr;
  check(api_->event_create(&event, cudaEventDisableTiming), "create an event");
  return {event, [api = api_](cudaEvent_t owned) { api->event_destroy(owned); }};
}

void Gpu::record(const OwnedEvent& event, cudaStream_t stream) const {
  check(api().event_record(event.get(), stream), "record an event");
}

void Gpu::make_wait(cudaStream_t stream, const OwnedEvent& event) const {
  check(api().stream_wait_event(stream, event.get()), "make a stream wait");
}

bool Gpu::has_happened(const OwnedEvent& event) const {
  const cudaError_t state = api_->event_query(event.get());
  if (state == cudaErrorNotReady) return false;
  check(state, "finish its work");
  return true;
}

std::shared_ptr<void> Gpu::allocate(std::size_t bytes, const OwnedStream& stream) const {
  void* memory = nullptr;
  check(api_->malloc_async(&memory, bytes, stream.get()), "allocate memory");
  return {memory, [api = api_, stream](void* owned) { api->free_async(owned, stream.get()); }};
}

void* Gpu::allocate_pinned(std::size_t bytes) const {
  void* memory = nullptr;
  check(api_->host_alloc(&memory, bytes), "allocate pinned memory");
  return memory;
}

}  // namespace allstep::detail::nccl
