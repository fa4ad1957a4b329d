#pragma once

#include <mutex>

#include "collectives/communicator.h"
#include "collectives/nccl/gpu.h"
#include "collectives/store.h"

namespace allstep::detail::nccl {

/// Collective. Checks that the ranks can form a communicator, and hands them rank 0's id for it.
ncclUniqueId agree_on_id(const Gpu& gpu, Store& store, int rank, int size);

/// A non-blocking ncclComm_t, which lets one thread at a time into NCCL. Callers need their GPU
/// current. After a call that starts something, no other but is_ready() and abort() may follow
/// until it is ready. Once it has ended, calls do nothing, and it is never ready.
class Session {
 public:
  Session(Gpu gpu, const ncclUniqueId& id, int rank, int size);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { abort(); }

  /// Whether NCCL has done its part of the last call. Throws any error that it has met since.
  bool is_ready();

  /// A barrier must come with a buffer, since NCCL has none of its own.
  void enqueue(const Collective& collective, const Buffer& buffer, cudaStream_t stream);

  /// Returns a handle, or null if NCCL will not register the memory. Ending deregisters all.
  void* register_memory(void* memory, std::size_t bytes);
  /// False if NCCL may still know the memory.
  bool deregister(void* handle);

  /// Ends in good order if that takes less than `limit`. All ranks must be doing the same.
  void finalize(Seconds limit);

  /// Ends at once, and with it the kernels that wait for other ranks.
  void abort() noexcept;

 private:
  ncclComm_t take();

  Gpu gpu_;
  int rank_;
  int size_;
  std::mutex mutex_;  ///< Held across calls that may block in CUDA.
  ncclComm_t comm_ = nullptr;
};

}  // namespace allstep::detail::nccl
