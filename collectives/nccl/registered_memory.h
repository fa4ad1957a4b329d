#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "collectives/communicator.h"
#include "collectives/nccl/gpu.h"
#include "collectives/nccl/session.h"

namespace allstep::detail::nccl {

/// Blocks from NCCL's allocator, registered with one communicator. They may outlive it.
///
/// Unlike LibTorch's allocator, NCCL's unmaps a block at once, whatever is queued on it. To wait
/// for the GPU would stall a step, so a block that its owner has dropped stays until a later
/// collective has ended, which proves that the GPU is past it.
class RegisteredMemory : public std::enable_shared_from_this<RegisteredMemory> {
 public:
  struct Block {
    void* data = nullptr;
    std::size_t bytes = 0;
    void* handle = nullptr;
    Stream stream = nullptr;
    std::optional<std::uint64_t> used_until;  ///< A collective that follows its last use.
  };

  explicit RegisteredMemory(Gpu gpu) : gpu_(std::move(gpu)) {}

  // These three need a Gpu::Scope, and a session that is ready.

  /// Without a handle it holds no memory either.
  Block allocate(Session& session, std::size_t bytes, Stream stream);
  /// Frees the dropped blocks that the GPU is past, now that collective `ended` has ended.
  void free_unused(Session& session, std::uint64_t ended);
  /// Frees all dropped blocks. If there are any, it waits for the GPU.
  void free_all(Session& session);

  /// Notes that collective `next` will follow the last use of the blocks dropped so far, and
  /// returns the streams that it has to wait for to that end.
  std::vector<Stream> fence(std::uint64_t next);

  /// The owner, which any thread may drop.
  std::shared_ptr<void> hand_out(const Block& block);
  /// Whether an address lies in a block that has an owner.
  bool holds(const void* address);

  /// Once the session has ended. From now on, dropping a block waits for the GPU and frees it.
  void close();

 private:
  static constexpr std::uint64_t kUntilClosed = UINT64_MAX;

  void free(Session& session, const Block& block);
  void drop(const Block& block);
  /// The dropped blocks. If there are any, it waits until the GPU is idle.
  std::vector<Block> take_all_after_waiting();

  Gpu gpu_;
  const pid_t process_ = ::getpid();
  std::mutex mutex_;
  std::vector<Block> owned_;
  std::vector<Block> dropped_;
  std::atomic<bool> closed_ = false;
};

}  // namespace allstep::detail::nccl
