#pragma once

#include <list>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "collectives/nccl/api.h"
#include "tests/collectives/emulator/fabric.h"
#include "tests/collectives/emulator/streams.h"

struct ncclComm;  // NOLINT(readability-identifier-naming)

namespace allstep::test {

struct EmulatorOptions {
  int gpus = Fabric::kMostRanks;
  cudaError_t driver_error = cudaSuccess;
  int nccl_version = NCCL_VERSION_CODE;
  ncclResult_t unique_id_error = ncclSuccess;
  /// How often a call reports ncclInProgress before its work is on the stream.
  int polls_in_progress = 1;
  /// How long a kernel waits before it touches its buffer.
  std::chrono::milliseconds kernel_delay{0};
  /// A record or a wait blocks while its stream holds this many tasks, and holds up event queries.
  std::size_t launch_queue = 1024;
  /// Whether NCCL uses NVLink SHARP unless NCCL_NVLS_ENABLE is 0 at its first start. No start
  /// succeeds after the abort of a communicator that used it.
  bool nvswitches = false;
  ncclResult_t mem_alloc_error = ncclSuccess;
  ncclResult_t register_error = ncclSuccess;
  /// Ignores this cudaStreamWaitEvent, counted from 1, as if the caller had left it out.
  int forgotten_wait = 0;
  /// Whether kernels accept memory that malloc_async() did not hand out, such as a CPU tensor's.
  bool any_memory = false;
  /// Device memory that something else hands out.
  std::span<const std::byte> memory;
};

/// CUDA and NCCL as one rank sees them, with host memory for device memory. A call that their
/// documentation forbids is refused, and noted as a violation.
class Emulator : public detail::nccl::Api {
 public:
  /// What the backend has done so far.
  struct Record {
    std::vector<std::string> violations;
    std::vector<std::string> endings;  ///< "finalize", "destroy" and "abort", as they were called.
    int synchronizations = 0;          ///< Calls that blocked the host until a stream was idle.
    int live_events = 0;
    std::size_t live_bytes = 0;

    struct Launch {
      Kernel kernel;
      const CUstream_st* stream;
      std::set<const CUstream_st*> after;  ///< Whose events it waited for since the last launch.
    };
    std::vector<Launch> launches;
  };

  explicit Emulator(EmulatorOptions options = {});
  ~Emulator() override;

  Record record() const;

  /// As when a link breaks: kernels end with their work undone, and the communicators report it.
  void fail_asynchronously(ncclResult_t error);

  /// A graph capture by the calling thread, in the global mode that PyTorch uses. Until it ends,
  /// calls that wait or ask about progress fail and spoil it, unless their thread has left that
  /// mode.
  void begin_capture();
  /// cudaErrorStreamCaptureInvalidated if it was spoilt.
  cudaError_t end_capture();

  const char* error_string(cudaError_t error) override;
  cudaError_t get_device_count(int* count) override;
  cudaError_t get_device(int* device) override;
  cudaError_t set_device(int device) override;
  cudaError_t get_pci_bus_id(char* text, int length, int device) override;
  cudaError_t exchange_capture_mode(cudaStreamCaptureMode* mode) override;
  cudaError_t device_synchronize() override;
  cudaError_t stream_priority_range(int* least, int* greatest) override;
  cudaError_t stream_create(cudaStream_t* stream, unsigned flags, int priority) override;
  cudaError_t stream_wait_event(cudaStream_t stream, cudaEvent_t event) override;
  cudaError_t stream_synchronize(cudaStream_t stream) override;
  cudaError_t stream_destroy(cudaStream_t stream) override;
  cudaError_t event_create(cudaEvent_t* event, unsigned flags) override;
  cudaError_t event_record(cudaEvent_t event, cudaStream_t stream) override;
  cudaError_t event_query(cudaEvent_t event) override;
  cudaError_t event_destroy(cudaEvent_t event) override;
  cudaError_t host_alloc(void** memory, std::size_t bytes) override;
  cudaError_t malloc_async(void** memory, std::size_t bytes, cudaStream_t stream) override;
  cudaError_t free_async(void* memory, cudaStream_t stream) override;
  cudaError_t memcpy_async(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind,
                           cudaStream_t stream) override;
  const char* error_string(ncclResult_t result) override;
  const char* last_error() override;
  ncclResult_t get_version(int* version) override;
  ncclResult_t get_unique_id(ncclUniqueId* id) override;
  ncclResult_t comm_init(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                         ncclConfig_t* config) override;
  ncclResult_t comm_get_async_error(ncclComm_t comm, ncclResult_t* state) override;
  ncclResult_t comm_finalize(ncclComm_t comm) override;
  ncclResult_t comm_destroy(ncclComm_t comm) override;
  ncclResult_t comm_abort(ncclComm_t comm) override;
  ncclResult_t mem_alloc(void** memory, std::size_t bytes) override;
  ncclResult_t mem_free(void* memory) override;
  ncclResult_t comm_register(ncclComm_t comm, void* memory, std::size_t bytes,
                             void** handle) override;
  ncclResult_t comm_deregister(ncclComm_t comm, void* handle) override;
  ncclResult_t all_reduce(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                          ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) override;
  ncclResult_t broadcast(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream) override;
  ncclResult_t all_gather(const void* send, void* receive, std::size_t send_count,
                          ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) override;
  ncclResult_t reduce_scatter(const void* send, void* receive, std::size_t receive_count,
                              ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                              cudaStream_t stream) override;
  ncclResult_t all_to_all(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) override;

 protected:
  /// The calling thread's.
  cudaStreamCaptureMode capture_mode();
  virtual ncclResult_t launch(Kernel kernel, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                              cudaStream_t stream);
  /// Whether NCCL's memory may be freed now. If not, it notes the violation.
  bool may_free(const void* memory);
  /// How many bytes a kernel reads, and how many it writes.
  static std::pair<std::size_t, std::size_t> bytes_of(const Kernel& kernel, ncclDataType_t type,
                                                      ncclComm_t comm);

 private:
  template <typename Result>
  Result refuse(Result result, const std::string& violation);
  int& current_device();
  bool spoils_capture();
  void await_room(cudaStream_t stream);
  bool is_pinned(const void* memory) const;
  CUstream_st& resolve(cudaStream_t stream);
  bool is_device_memory(const void* memory, std::size_t bytes) const;
  const char* objection_to(const Kernel& kernel, ncclDataType_t type, ncclComm& comm,
                           cudaStream_t stream);

  EmulatorOptions options_;
  mutable std::mutex mutex_;
  std::mutex driver_;  ///< Held by a call that waits for room in a launch queue.
  Record record_;
  std::optional<bool> uses_nvls_;
  bool nvls_is_broken_ = false;
  std::set<CUstream_st*> streams_;
  int waits_ = 0;
  std::map<std::thread::id, int> devices_;
  std::map<std::thread::id, cudaStreamCaptureMode> capture_modes_;  ///< Global unless set.
  std::optional<std::thread::id> capturing_thread_;
  bool capture_is_spoilt_ = false;
  std::list<std::vector<std::byte>> pinned_;
  std::map<const CUstream_st*, std::set<const CUstream_st*>> waited_for_;
  std::map<const std::byte*, std::size_t> blocks_;
  std::vector<detail::FileDescriptor> fabric_files_;
  std::list<ncclComm> comms_;  ///< Ended ones stay, so that a late call is caught.
  std::map<int, CUstream_st> default_streams_;
};

template <typename Result>
Result Emulator::refuse(Result result, const std::string& violation) {
  record_.violations.push_back(violation);
  return result;
}

}  // namespace allstep::test
