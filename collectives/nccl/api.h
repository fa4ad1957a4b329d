#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <map>
#include <memory>
#include <mutex>

namespace allstep::detail::nccl {

struct LaunchQueue;

/// Every call that the backend makes to CUDA and NCCL, with their own types and meanings. Tests
/// put an emulator behind it.
class Api {
 public:
  virtual ~Api() = default;

  virtual const char* error_string(cudaError_t error) = 0;
  virtual cudaError_t get_device_count(int* count) = 0;
  virtual cudaError_t get_device(int* device) = 0;
  virtual cudaError_t set_device(int device) = 0;
  virtual cudaError_t get_pci_bus_id(char* text, int length, int device) = 0;
  virtual cudaError_t exchange_capture_mode(cudaStreamCaptureMode* mode) = 0;
  virtual cudaError_t device_synchronize() = 0;

  virtual cudaError_t stream_priority_range(int* least, int* greatest) = 0;
  virtual cudaError_t stream_create(cudaStream_t* stream, unsigned flags, int priority) = 0;
  virtual cudaError_t stream_wait_event(cudaStream_t stream, cudaEvent_t event) = 0;
  virtual cudaError_t stream_synchronize(cudaStream_t stream) = 0;
  virtual cudaError_t stream_destroy(cudaStream_t stream) = 0;

  virtual cudaError_t event_create(cudaEvent_t* event, unsigned flags) = 0;
  virtual cudaError_t event_record(cudaEvent_t event, cudaStream_t stream) = 0;
  virtual cudaError_t event_query(cudaEvent_t event) = 0;
  virtual cudaError_t event_destroy(cudaEvent_t event) = 0;

  virtual cudaError_t host_alloc(void** memory, std::size_t bytes) = 0;
  virtual cudaError_t malloc_async(void** memory, std::size_t bytes, cudaStream_t stream) = 0;
  virtual cudaError_t free_async(void* memory, cudaStream_t stream) = 0;
  virtual cudaError_t memcpy_async(void* target, const void* source, std::size_t bytes,
                                   cudaMemcpyKind kind, cudaStream_t stream) = 0;

  virtual const char* error_string(ncclResult_t result) = 0;
  virtual const char* last_error() = 0;
  virtual ncclResult_t get_version(int* version) = 0;
  virtual ncclResult_t get_unique_id(ncclUniqueId* id) = 0;
  virtual ncclResult_t comm_init(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                 ncclConfig_t* config) = 0;
  virtual ncclResult_t comm_get_async_error(ncclComm_t comm, ncclResult_t* state) = 0;
  virtual ncclResult_t comm_finalize(ncclComm_t comm) = 0;
  virtual ncclResult_t comm_destroy(ncclComm_t comm) = 0;
  virtual ncclResult_t comm_abort(ncclComm_t comm) = 0;

  virtual ncclResult_t mem_alloc(void** memory, std::size_t bytes) = 0;
  virtual ncclResult_t mem_free(void* memory) = 0;
  virtual ncclResult_t comm_register(ncclComm_t comm, void* memory, std::size_t bytes,
                                     void** handle) = 0;
  virtual ncclResult_t comm_deregister(ncclComm_t comm, void* handle) = 0;

  virtual ncclResult_t all_reduce(const void* send, void* receive, std::size_t count,
                                  ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                  cudaStream_t stream) = 0;
  virtual ncclResult_t broadcast(const void* send, void* receive, std::size_t count,
                                 ncclDataType_t type, int root, ncclComm_t comm,
                                 cudaStream_t stream) = 0;
  virtual ncclResult_t all_gather(const void* send, void* receive, std::size_t send_count,
                                  ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) = 0;
  virtual ncclResult_t reduce_scatter(const void* send, void* receive, std::size_t receive_count,
                                      ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                      cudaStream_t stream) = 0;
  /// `count` is what each pair of ranks exchanges.
  virtual ncclResult_t all_to_all(const void* send, void* receive, std::size_t count,
                                  ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) = 0;

 private:
  friend class Gpu;

  std::mutex launch_queues_mutex_;
  std::map<int, std::weak_ptr<LaunchQueue>> launch_queues_;  ///< By GPU.
};

/// The real libraries. Only what links allstep_nccl_vendor has this.
std::shared_ptr<Api> vendor_api();

}  // namespace allstep::detail::nccl
