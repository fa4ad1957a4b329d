#include <unistd.h>

#include <cstdlib>
#include <optional>

#include "common/host.h"
#include "common/text.h"
#include "tests/collectives/emulator/emulator.h"

struct ncclComm {  // NOLINT(readability-identifier-naming)
  ncclComm(const std::string& path, int rank, int size, int device)
      : fabric(path, rank, size), rank(rank), size(size), device(device) {}

  bool kernels_have_ended() const {
    return !last_kernel.valid() ||
           last_kernel.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  bool has_registered(const void* memory) const {
    const auto next = registered.upper_bound(memory);
    if (next == registered.begin()) return false;
    const auto& [begin, bytes] = *std::prev(next);
    return memory < static_cast<const std::byte*>(begin) + bytes;
  }

  allstep::test::Fabric fabric;
  std::map<const void*, std::size_t> registered;  ///< A block's address is also its handle.
  int rank;
  int size;
  int device;
  ncclResult_t error = ncclSuccess;
  bool finalized = false;
  bool ended = false;
  std::shared_future<void> last_kernel;

  /// The rest of a call that returned ncclInProgress. It returns whether it is done.
  std::function<bool()> in_progress;
  int polls_left = 0;
  /// The threads that are in a call on this communicator.
  std::atomic<int> callers = 0;
};

namespace allstep::test {
namespace {

using detail::DataType;
using detail::Operation;

std::optional<DataType> type_of(ncclDataType_t type) {
  static const std::map<ncclDataType_t, DataType> types{
      {ncclInt8, DataType::Int8},      {ncclUint8, DataType::UInt8},
      {ncclInt32, DataType::Int32},    {ncclInt64, DataType::Int64},
      {ncclHalf, DataType::Float16},   {ncclFloat, DataType::Float32},
      {ncclDouble, DataType::Float64}, {ncclBfloat16, DataType::BFloat16}};
  return types.contains(type) ? std::optional(types.at(type)) : std::nullopt;
}

/// Takes the emulator's lock, but first sees whether another thread is using the communicator.
class Entry {
 public:
  Entry(ncclComm* comm, std::mutex& mutex)
      : comm_(comm), crowded_(comm != nullptr && comm->callers++ > 0), lock_(mutex) {}
  ~Entry() {
    if (comm_ != nullptr) --comm_->callers;
  }

  const char* objection() const {
    if (comm_ == nullptr || comm_->ended) return "a call on a communicator that has ended";
    return crowded_ ? "two threads in one communicator" : nullptr;
  }

  const char* objection_to_new_work() const {
    if (objection() != nullptr) return objection();
    if (comm_->in_progress) return "a call before the last one's ncclInProgress was over";
    return comm_->finalized ? "a call after ncclCommFinalize" : nullptr;
  }

  void unlock() { lock_.unlock(); }

 private:
  ncclComm* comm_;
  bool crowded_;
  std::unique_lock<std::mutex> lock_;
};

Kernel kernel_for(Operation operation, const void* send, void* receive, std::size_t count,
                  int root = 0) {
  return {operation,
          static_cast<const std::byte*>(send),
          static_cast<std::byte*>(receive),
          count,
          DataType::UInt8,
          ReduceOp::Sum,
          root};
}

}  // namespace

Emulator::Emulator(EmulatorOptions options) : options_(options) {
  if (!options.memory.empty()) blocks_[options.memory.data()] = options.memory.size();
}

Emulator::~Emulator() = default;

void Emulator::fail_asynchronously(ncclResult_t error) {
  const std::lock_guard lock(mutex_);
  for (ncclComm& comm : comms_) {
    comm.error = error;
    comm.fabric.stop();
  }
}

const char* Emulator::error_string(ncclResult_t result) {
  return result == ncclSystemError ? "emulated system error" : "emulated NCCL error";
}

const char* Emulator::last_error() { return "emulated detail"; }

ncclResult_t Emulator::get_version(int* version) {
  *version = options_.nccl_version;
  return ncclSuccess;
}

ncclResult_t Emulator::get_unique_id(ncclUniqueId* id) {
  if (options_.unique_id_error != ncclSuccess) return options_.unique_id_error;
  const std::lock_guard lock(mutex_);
  *id = {};
  detail::concat("/proc/", ::getpid(), "/fd/", fabric_files_.emplace_back(Fabric::create()).get())
      .copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t Emulator::comm_init(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                 ncclConfig_t* config) {
  const std::lock_guard lock(mutex_);
  if (config->magic != 0xcafebeef || config->size != sizeof *config) {
    return refuse(ncclInvalidArgument, "a config without NCCL_CONFIG_INITIALIZER");
  }
  if (config->blocking != 0) {
    return refuse(ncclInvalidUsage, "a blocking communicator, which cannot be aborted safely");
  }
  if (rank < 0 || rank >= size || size > Fabric::kMostRanks) {
    return refuse(ncclInvalidArgument, "a rank out of range");
  }
  // A passing failure, for the one process that deletes this file.
  const char* fault = std::getenv("ALLSTEP_TEST_NCCL_FAULT");
  if (fault != nullptr && ::unlink(fault) == 0) return ncclSystemError;
  if (!uses_nvls_) {
    uses_nvls_ = options_.nvswitches && detail::environment_variable("NCCL_NVLS_ENABLE") != "0";
  }
  if (nvls_is_broken_) return ncclUnhandledCudaError;
  ncclComm& made = comms_.emplace_back(id.internal, rank, size, current_device());
  made.in_progress = [&made] { return made.fabric.all_have_joined(); };
  made.polls_left = options_.polls_in_progress;
  *comm = &made;
  return ncclInProgress;
}

ncclResult_t Emulator::comm_get_async_error(ncclComm_t comm, ncclResult_t* state) {
  const Entry entry(comm, mutex_);
  if (entry.objection() != nullptr) return refuse(ncclInvalidArgument, entry.objection());
  if (comm->in_progress && --comm->polls_left < 0 && comm->in_progress()) comm->in_progress = {};
  *state = comm->error == ncclSuccess && comm->in_progress ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t Emulator::comm_finalize(ncclComm_t comm) {
  const Entry entry(comm, mutex_);
  if (const char* objection = entry.objection_to_new_work()) {
    return refuse(ncclInvalidArgument, objection);
  }
  if (comm->error != ncclSuccess) return refuse(ncclInvalidUsage, "finalize after an error");
  record_.endings.emplace_back("finalize");
  comm->finalized = true;
  comm->in_progress = [comm] { return comm->kernels_have_ended(); };
  comm->polls_left = options_.polls_in_progress;
  return ncclInProgress;
}

ncclResult_t Emulator::comm_destroy(ncclComm_t comm) {
  const Entry entry(comm, mutex_);
  if (entry.objection() != nullptr) return refuse(ncclInvalidArgument, entry.objection());
  if (!comm->finalized || comm->in_progress) {
    return refuse(ncclInvalidUsage, "destroy before finalize was over, which may block for ever");
  }
  record_.endings.emplace_back("destroy");
  comm->ended = true;
  return ncclSuccess;
}

ncclResult_t Emulator::comm_abort(ncclComm_t comm) {
  Entry entry(comm, mutex_);
  if (entry.objection() != nullptr) return refuse(ncclInvalidArgument, entry.objection());
  record_.endings.emplace_back("abort");
  comm->ended = true;
  nvls_is_broken_ = uses_nvls_ == true;
  comm->fabric.abort();
  const auto last_kernel = comm->last_kernel;
  entry.unlock();
  if (last_kernel.valid()) last_kernel.wait();
  return ncclSuccess;
}

ncclResult_t Emulator::mem_alloc(void** memory, std::size_t bytes) {
  if (options_.mem_alloc_error != ncclSuccess) return options_.mem_alloc_error;
  Emulator::malloc_async(memory, bytes, nullptr);
  return ncclSuccess;
}

bool Emulator::may_free(const void* memory) {
  const std::lock_guard lock(mutex_);
  const auto knows_it = [&](const ncclComm& comm) {
    return !comm.ended && comm.has_registered(memory);
  };
  return std::ranges::none_of(comms_, knows_it) || refuse(false, "registered memory was freed");
}

// It does not wait for work that is queued on the memory.
ncclResult_t Emulator::mem_free(void* memory) {
  if (!may_free(memory)) return ncclInvalidUsage;
  const std::lock_guard lock(mutex_);
  const auto block = blocks_.extract(static_cast<const std::byte*>(memory));
  if (!block) return refuse(ncclInvalidArgument, "memory freed that was not allocated");
  record_.live_bytes -= block.mapped();
  delete[] block.key();
  return ncclSuccess;
}

ncclResult_t Emulator::comm_register(ncclComm_t comm, void* memory, std::size_t bytes,
                                     void** handle) {
  const Entry entry(comm, mutex_);
  if (const char* objection = entry.objection_to_new_work()) {
    return refuse(ncclInvalidArgument, objection);
  }
  if (options_.register_error != ncclSuccess) return options_.register_error;
  *handle = detail::environment_variable("NCCL_LOCAL_REGISTER") == "0" ? nullptr : memory;
  if (*handle != nullptr) comm->registered[memory] = bytes;
  return ncclSuccess;
}

ncclResult_t Emulator::comm_deregister(ncclComm_t comm, void* handle) {
  const Entry entry(comm, mutex_);
  if (const char* objection = entry.objection_to_new_work()) {
    return refuse(ncclInvalidArgument, objection);
  }
  if (comm->registered.erase(handle) == 0) return refuse(ncclInvalidUsage, "an unknown handle");
  return ncclSuccess;
}

std::pair<std::size_t, std::size_t> Emulator::bytes_of(const Kernel& kernel, ncclDataType_t type,
                                                       ncclComm_t comm) {
  const std::size_t part = kernel.count * detail::size_of(type_of(type).value_or(DataType::UInt8));
  if (kernel.operation == Operation::AllToAll) return {part * comm->size, part * comm->size};
  return {kernel.operation == Operation::ReduceScatter ? part * comm->size : part,
          kernel.operation == Operation::AllGather ? part * comm->size : part};
}

const char* Emulator::objection_to(const Kernel& kernel, ncclDataType_t type, ncclComm& comm,
                                   cudaStream_t stream) {
  if (resolve(stream).device != comm.device) return "a stream of another GPU";
  if (kernel.root < 0 || kernel.root >= comm.size) return "a root out of range";
  const std::size_t part = kernel.count * detail::size_of(kernel.type);
  const bool scatters = kernel.operation == Operation::ReduceScatter;
  const bool gathers = kernel.operation == Operation::AllGather;
  const auto [sent, received] = bytes_of(kernel, type, &comm);
  if (!options_.any_memory &&
      !(is_device_memory(kernel.send, sent) && is_device_memory(kernel.receive, received))) {
    return "a buffer that is not device memory, or is too short";
  }
  const bool overlap =
      kernel.send < kernel.receive + received && kernel.receive < kernel.send + sent;
  if (overlap && kernel.operation == Operation::AllToAll) return "an all-to-all in place";
  const bool in_place = kernel.send + (scatters ? comm.rank * part : 0) ==
                        kernel.receive + (gathers ? comm.rank * part : 0);
  return overlap && !in_place ? "buffers that overlap, but not in place" : nullptr;
}

ncclResult_t Emulator::launch(Kernel kernel, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                              cudaStream_t stream) {
  const Entry entry(comm, mutex_);
  if (const char* objection = entry.objection_to_new_work()) {
    return refuse(ncclInvalidArgument, objection);
  }
  if (comm->error != ncclSuccess) return comm->error;
  kernel.averages =
      op == ncclAvg && (type == ncclFloat || type == ncclDouble || type == ncclBfloat16);
  if (!type_of(type) || (op != ncclSum && op != ncclMin && op != ncclMax && !kernel.averages)) {
    return refuse(ncclInvalidArgument, "a type or reduction that is not emulated");
  }
  kernel.type = *type_of(type);
  kernel.op = op == ncclMax ? ReduceOp::Max : op == ncclMin ? ReduceOp::Min : ReduceOp::Sum;
  if (const char* objection = objection_to(kernel, type, *comm, stream)) {
    return refuse(ncclInvalidArgument, objection);
  }
  kernel.registered = comm->has_registered(kernel.send) && comm->has_registered(kernel.receive);
  CUstream_st& queue = resolve(stream);
  record_.launches.push_back({kernel, &queue, std::exchange(waited_for_[&queue], {})});
  const auto enqueue = [comm, kernel, &queue, delay = options_.kernel_delay] {
    queue.push([=] {
      std::this_thread::sleep_for(delay);
      comm->fabric.run(kernel);
    });
    comm->last_kernel = queue.mark();
    return true;
  };
  if (options_.polls_in_progress == 0) {
    enqueue();
    return ncclSuccess;
  }
  comm->in_progress = enqueue;
  comm->polls_left = options_.polls_in_progress;
  return ncclInProgress;
}

ncclResult_t Emulator::all_reduce(const void* send, void* receive, std::size_t count,
                                  ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                  cudaStream_t stream) {
  return launch(kernel_for(Operation::AllReduce, send, receive, count), type, op, comm, stream);
}

ncclResult_t Emulator::broadcast(const void* send, void* receive, std::size_t count,
                                 ncclDataType_t type, int root, ncclComm_t comm,
                                 cudaStream_t stream) {
  return launch(kernel_for(Operation::Broadcast, send, receive, count, root), type, ncclSum, comm,
                stream);
}

ncclResult_t Emulator::all_gather(const void* send, void* receive, std::size_t send_count,
                                  ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return launch(kernel_for(Operation::AllGather, send, receive, send_count), type, ncclSum, comm,
                stream);
}

ncclResult_t Emulator::reduce_scatter(const void* send, void* receive, std::size_t receive_count,
                                      ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                      cudaStream_t stream) {
  return launch(kernel_for(Operation::ReduceScatter, send, receive, receive_count), type, op, comm,
                stream);
}

ncclResult_t Emulator::all_to_all(const void* send, void* receive, std::size_t count,
                                  ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return launch(kernel_for(Operation::AllToAll, send, receive, count), type, ncclSum, comm, stream);
}

}  // namespace allstep::test
