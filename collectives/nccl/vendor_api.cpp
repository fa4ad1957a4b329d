#include "collectives/nccl/api.h"

namespace allstep::detail::nccl {
namespace {

/// CUDA remembers a thread's last error, and LibTorch would take it for one of its own kernel's.
cudaError_t handled(cudaError_t error) {
  if (error != cudaSuccess) static_cast<void>(cudaGetLastError());
  return error;
}

class VendorApi final : public Api {
 public:
  const char* error_string(cudaError_t error) override { return cudaGetErrorString(error); }
  cudaError_t get_device_count(int* count) override { return handled(cudaGetDeviceCount(count)); }
  cudaError_t get_device(int* device) override { return handled(cudaGetDevice(device)); }
  cudaError_t set_device(int device) override { return handled(cudaSetDevice(device)); }
  cudaError_t get_pci_bus_id(char* text, int length, int device) override {
    return handled(cudaDeviceGetPCIBusId(text, length, device));
  }
  cudaError_t exchange_capture_mode(cudaStreamCaptureMode* mode) override {
    return handled(cudaThreadExchangeStreamCaptureMode(mode));
  }
  cudaError_t device_synchronize() override { return handled(cudaDeviceSynchronize()); }
  cudaError_t stream_priority_range(int* least, int* greatest) override {
    return handled(cudaDeviceGetStreamPriorityRange(least, greatest));
  }
  cudaError_t stream_create(cudaStream_t* stream, unsigned flags, int priority) override {
    return handled(cudaStreamCreateWithPriority(stream, flags, priority));
  }
  cudaError_t stream_wait_event(cudaStream_t stream, cudaEvent_t event) override {
    return handled(cudaStreamWaitEvent(stream, event));
  }
  cudaError_t stream_synchronize(cudaStream_t stream) override {
    return handled(cudaStreamSynchronize(stream));
  }
  cudaError_t stream_destroy(cudaStream_t stream) override {
    return handled(cudaStreamDestroy(stream));
  }
  cudaError_t event_create(cudaEvent_t* event, unsigned flags) override {
    return handled(cudaEventCreateWithFlags(event, flags));
  }
  cudaError_t event_record(cudaEvent_t event, cudaStream_t stream) override {
    return handled(cudaEventRecord(event, stream));
  }
  cudaError_t event_query(cudaEvent_t event) override { return handled(cudaEventQuery(event)); }
  cudaError_t event_destroy(cudaEvent_t event) override { return handled(cudaEventDestroy(event)); }
  cudaError_t host_alloc(void** memory, std::size_t bytes) override {
    return handled(cudaHostAlloc(memory, bytes, cudaHostAllocDefault));
  }
  cudaError_t malloc_async(void** memory, std::size_t bytes, cudaStream_t stream) override {
    return handled(cudaMallocAsync(memory, bytes, stream));
  }
  cudaError_t free_async(void* memory, cudaStream_t stream) override {
    return handled(cudaFreeAsync(memory, stream));
  }
  cudaError_t memcpy_async(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind,
                           cudaStream_t stream) override {
    return handled(cudaMemcpyAsync(target, source, bytes, kind, stream));
  }
  const char* error_string(ncclResult_t result) override { return ncclGetErrorString(result); }
  const char* last_error() override { return ncclGetLastError(nullptr); }
  ncclResult_t get_version(int* version) override { return ncclGetVersion(version); }
  ncclResult_t get_unique_id(ncclUniqueId* id) override { return ncclGetUniqueId(id); }
  ncclResult_t comm_init(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                         ncclConfig_t* config) override {
    return ncclCommInitRankConfig(comm, size, id, rank, config);
  }
  ncclResult_t comm_get_async_error(ncclComm_t comm, ncclResult_t* state) override {
    return ncclCommGetAsyncError(comm, state);
  }
  ncclResult_t comm_finalize(ncclComm_t comm) override { return ncclCommFinalize(comm); }
  ncclResult_t comm_destroy(ncclComm_t comm) override { return ncclCommDestroy(comm); }
  ncclResult_t comm_abort(ncclComm_t comm) override { return ncclCommAbort(comm); }
  ncclResult_t mem_alloc(void** memory, std::size_t bytes) override {
    return ncclMemAlloc(memory, bytes);
  }
  ncclResult_t mem_free(void* memory) override { return ncclMemFree(memory); }
  ncclResult_t comm_register(ncclComm_t comm, void* memory, std::size_t bytes,
                             void** handle) override {
    return ncclCommRegister(comm, memory, bytes, handle);
  }
  ncclResult_t comm_deregister(ncclComm_t comm, void* handle) override {
    return ncclCommDeregister(comm, handle);
  }
  ncclResult_t all_reduce(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                          ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) override {
    return ncclAllReduce(send, receive, count, type, op, comm, stream);
  }
  ncclResult_t broadcast(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream) override {
    return ncclBroadcast(send, receive, count, type, root, comm, stream);
  }
  ncclResult_t all_gather(const void* send, void* receive, std::size_t send_count,
                          ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) override {
    return ncclAllGather(send, receive, send_count, type, comm, stream);
  }
  ncclResult_t reduce_scatter(const void* send, void* receive, std::size_t receive_count,
                              ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                              cudaStream_t stream) override {
    return ncclReduceScatter(send, receive, receive_count, type, op, comm, stream);
  }
  ncclResult_t all_to_all(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) override {
    return ncclAlltoAll(send, receive, count, type, comm, stream);
  }
};

}  // namespace

std::shared_ptr<Api> vendor_api() { return std::make_shared<VendorApi>(); }

}  // namespace allstep::detail::nccl
