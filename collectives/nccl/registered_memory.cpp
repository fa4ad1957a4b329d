#include "collectives/nccl/registered_memory.h"

#include <algorithm>

namespace allstep::detail::nccl {

RegisteredMemory::Block RegisteredMemory::allocate(Session& session, std::size_t bytes,
                                                   Stream stream) {
  Block block{.bytes = bytes, .stream = stream};
  if (gpu_.api().mem_alloc(&block.data, bytes) != ncclSuccess) return {};
  block.handle = session.register_memory(block.data, bytes);
  if (block.handle != nullptr) return block;
  gpu_.api().mem_free(block.data);
  return {};
}

void RegisteredMemory::free(Session& session, const Block& block) {
  if (session.deregister(block.handle)) {
    gpu_.api().mem_free(block.data);
    return;
  }
  const std::lock_guard lock(mutex_);
  dropped_.push_back(block);
  dropped_.back().used_until = kUntilClosed;
}

void RegisteredMemory::free_unused(Session& session, std::uint64_t ended) {
  std::unique_lock lock(mutex_);
  const auto rest = std::ranges::partition(
      dropped_, [&](const Block& block) { return !block.used_until || *block.used_until > ended; });
  const std::vector<Block> unused(rest.begin(), rest.end());
  dropped_.erase(rest.begin(), rest.end());
  lock.unlock();
  for (const Block& block : unused) free(session, block);
}

void RegisteredMemory::free_all(Session& session) {
  for (const Block& block : take_all_after_waiting()) free(session, block);
}

std::vector<Stream> RegisteredMemory::fence(std::uint64_t next) {
  const std::lock_guard lock(mutex_);
  std::vector<Stream> streams;
  for (Block& block : dropped_) {
    if (block.used_until) continue;
    block.used_until = next;
    streams.push_back(block.stream);
  }
  return streams;
}

std::shared_ptr<void> RegisteredMemory::hand_out(const Block& block) {
  {
    const std::lock_guard lock(mutex_);
    owned_.push_back(block);
  }
  return {block.data, [self = shared_from_this(), block](void* /*data*/) { self->drop(block); }};
}

bool RegisteredMemory::holds(const void* address) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(owned_, [&](const Block& block) {
    return address >= block.data && address < static_cast<std::byte*>(block.data) + block.bytes;
  });
}

void RegisteredMemory::close() {
  closed_ = true;
  try {
    const Gpu::Scope scope(gpu_);
    for (const Block& block : take_all_after_waiting()) gpu_.api().mem_free(block.data);
  } catch (const VendorError&) {  // NOLINT(bugprone-empty-catch): CUDA is gone, its memory too.
  }
}

void RegisteredMemory::drop(const Block& block) {
  if (::getpid() != process_) return;  // A fork has no access to its parent's GPU.
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(owned_, [&](const Block& each) { return each.data == block.data; });
    dropped_.push_back(block);
  }
  if (closed_) close();
}

std::vector<RegisteredMemory::Block> RegisteredMemory::take_all_after_waiting() {
  std::unique_lock lock(mutex_);
  std::vector<Block> all = std::exchange(dropped_, {});
  lock.unlock();
  if (!all.empty()) gpu_.api().device_synchronize();
  return all;
}

}  // namespace allstep::detail::nccl
