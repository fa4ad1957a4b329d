#include "collectives/nccl/session.h"

#include <cstdlib>
#include <map>

#include "collectives/store_gather.h"
#include "common/deadline.h"
#include "common/host.h"
#include "common/text.h"
#include "common/wire.h"

namespace allstep::detail::nccl {
namespace {

ncclDataType_t nccl_type(DataType type) {
  switch (type) {
    case DataType::Float32:
      return ncclFloat32;
    case DataType::Float64:
      return ncclFloat64;
    case DataType::Float16:
      return ncclFloat16;
    case DataType::BFloat16:
      return ncclBfloat16;
    case DataType::Int8:
      return ncclInt8;
    case DataType::UInt8:
      return ncclUint8;
    case DataType::Int32:
      return ncclInt32;
    case DataType::Int64:
      return ncclInt64;
  }
  throw Error("unknown data type");
}

ncclRedOp_t nccl_op(const Collective& collective) {
  if (collective.buffer.averaged) return ncclAvg;
  const ReduceOp op = collective.op;
  return op == ReduceOp::Sum ? ncclSum : op == ReduceOp::Min ? ncclMin : ncclMax;
}

/// What NCCL would find out about a rank later, and put less clearly.
struct RankSetup {
  std::string host_name;
  std::string host;  ///< NCCL takes ranks with different NCCL_HOSTIDs to be on different hosts.
  std::string gpu;
  std::string version;
  std::string id;  ///< Rank 0's.
  std::string problem;
  std::string mishap;  ///< A problem that may pass.
  int member = 0;      ///< Its job-wide id.
};

void open_rendezvous(const Gpu& gpu, RankSetup& setup) {
  try {
    ncclUniqueId id{};
    gpu.check(gpu.api().get_unique_id(&id), "open its rendezvous");
    setup.id.assign(id.internal, sizeof id.internal);
  } catch (const VendorError& error) {
    setup.mishap = error.what();
  }
}

std::string pack_own_setup(const Gpu& gpu, int rank) {
  RankSetup setup{host_name(), environment_variable("NCCL_HOSTID").value_or("")};
  if (setup.host.empty()) setup.host = host_name() + machine_identity();
  try {
    setup.gpu = gpu.pci_address();
    setup.version = gpu.nccl_version();
    if (environment_variable("NCCL_COMM_BLOCKING") == "1") {
      throw Error("NCCL_COMM_BLOCKING=1 would make NCCL wait without a deadline; unset it");
    }
    if (rank == 0) open_rendezvous(gpu, setup);
  } catch (const Error& error) {
    setup.problem = error.what();
  }
  return wire::pack(setup.host_name, setup.host, setup.gpu, setup.version, setup.id, setup.problem,
                    setup.mishap);
}

void require_one_version(const std::vector<RankSetup>& setups) {
  for (int peer = 1; peer < std::ssize(setups); ++peer) {
    if (setups[peer].version == setups[0].version) continue;
    throw Error(concat("the ranks differ in their NCCL: rank ", setups[0].member, " on ",
                       setups[0].host_name, " has ", setups[0].version, ", rank ",
                       setups[peer].member, " on ", setups[peer].host_name, " has ",
                       setups[peer].version, "; install the same torch on every host"));
  }
}

void require_own_gpus(const std::vector<RankSetup>& setups) {
  if (environment_variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1") return;
  std::map<std::pair<std::string, std::string>, int> users;
  for (int peer = 0; peer < std::ssize(setups); ++peer) {
    const RankSetup& setup = setups[peer];
    const auto [user, is_first] = users.emplace(std::pair(setup.host, setup.gpu), setup.member);
    if (is_first) continue;
    throw Error(concat("there are more ranks than visible GPUs on ", setup.host_name, ": ranks ",
                       user->second, " and ", setup.member, " would share the GPU at ", setup.gpu,
                       "; start one rank per GPU, or list more in CUDA_VISIBLE_DEVICES"));
  }
}

/// Slurm then confines each task to its GPU, whose peers NCCL finds but CUDA cannot open.
bool slurm_hides_peer_gpus() {
  return environment_variable("SLURM_GPUS_PER_TASK") ||
         contains(environment_variable("SLURM_TRES_PER_TASK").value_or(""), "gpu");
}

/// For calls in which NCCL may connect to a peer, as it does on first use.
void check_connecting(const Gpu& gpu, ncclResult_t result, const char* action) {
  try {
    gpu.check(result, action);
  } catch (const VendorError& error) {
    if (result != ncclUnhandledCudaError || !slurm_hides_peer_gpus()) throw;
    throw VendorError(concat(error.what(), "; Slurm's --gpus-per-task hides the other ranks' GPUs ",
                             "from NCCL, so ask for --gpus-per-node instead"));
  }
}

}  // namespace

ncclUniqueId agree_on_id(const Gpu& gpu, Store& store, int rank, int size) {
  // With NVLink SHARP, a process may fail to start a communicator after it has aborted one. NCCL
  // reads the variable once, so it is set before the first start.
  if (store.abort_signal()) ::setenv("NCCL_NVLS_ENABLE", "0", /*replace=*/0);
  std::vector<RankSetup> setups;
  for (const auto& bytes :
       exchange_values(store, rank, size, "nccl/setups", pack_own_setup(gpu, rank))) {
    wire::Reader in(bytes);
    setups.push_back({in.text(), in.text(), in.text(), in.text(), in.text(), in.text(), in.text(),
                      store.id_of(static_cast<int>(setups.size()))});
  }
  if (!setups[rank].problem.empty()) throw Error(setups[rank].problem);
  for (int peer = 0; peer < size; ++peer) {
    const std::string trouble = setups[peer].problem + setups[peer].mishap;
    if (trouble.empty()) continue;
    throw PeerError(setups[peer].member, concat("rank ", setups[peer].member, " on ",
                                                setups[peer].host_name, ": ", trouble));
  }
  require_one_version(setups);
  require_own_gpus(setups);
  ncclUniqueId id{};
  setups[0].id.copy(id.internal, sizeof id.internal);
  return id;
}

Session::Session(Gpu gpu, const ncclUniqueId& id, int rank, int size)
    : gpu_(std::move(gpu)), rank_(rank), size_(size) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  check_connecting(gpu_, gpu_.api().comm_init(&comm_, size, id, rank, &config), "start");
}

bool Session::is_ready() {
  const std::lock_guard lock(mutex_);
  if (comm_ == nullptr) return false;
  ncclResult_t state = ncclSuccess;
  gpu_.check(gpu_.api().comm_get_async_error(comm_, &state), "tell its state");
  check_connecting(gpu_, state, "go on");
  return state == ncclSuccess;
}

void Session::enqueue(const Collective& collective, const Buffer& buffer, cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  if (comm_ == nullptr) return;
  Api& api = gpu_.api();
  void* const all = buffer.data;
  void* const own = buffer.own_part != nullptr
                        ? buffer.own_part
                        : static_cast<std::byte*>(all) + buffer.bytes() / size_ * rank_;
  const std::size_t share = buffer.count / size_;
  const ncclDataType_t type = nccl_type(buffer.type);
  const ncclRedOp_t op = nccl_op(collective);
  ncclResult_t result = ncclSuccess;
  switch (collective.operation) {
    case Operation::Barrier:
    case Operation::AllReduce:
      result = api.all_reduce(all, all, buffer.count, type, op, comm_, stream);
      break;
    case Operation::Broadcast:
      result = api.broadcast(all, all, buffer.count, type, collective.root, comm_, stream);
      break;
    case Operation::AllGather:
      result = api.all_gather(own, all, share, type, comm_, stream);
      break;
    case Operation::ReduceScatter:
      result = api.reduce_scatter(all, own, share, type, op, comm_, stream);
      break;
    case Operation::AllToAll:
      result = api.all_to_all(all, own, share, type, comm_, stream);
      break;
  }
  check_connecting(gpu_, result, "queue its work");
}

void* Session::register_memory(void* memory, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  void* handle = nullptr;
  const bool done =
      comm_ != nullptr && gpu_.api().comm_register(comm_, memory, bytes, &handle) == ncclSuccess;
  return done ? handle : nullptr;
}

bool Session::deregister(void* handle) {
  const std::lock_guard lock(mutex_);
  return comm_ != nullptr && gpu_.api().comm_deregister(comm_, handle) == ncclSuccess;
}

ncclComm_t Session::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(comm_, nullptr);
}

void Session::finalize(Seconds limit) {
  {
    const std::lock_guard lock(mutex_);
    gpu_.check(gpu_.api().comm_finalize(comm_), "finalize");
  }
  for (const Stopwatch stopwatch; !is_ready(); stopwatch.pause(Seconds(1e-2))) {
    if (stopwatch.waited() > limit) throw VendorError("NCCL did not finalize in time");
  }
  gpu_.check(gpu_.api().comm_destroy(take()), "free its resources");
}

void Session::abort() noexcept {
  if (ncclComm_t comm = take()) gpu_.api().comm_abort(comm);
}

}  // namespace allstep::detail::nccl
