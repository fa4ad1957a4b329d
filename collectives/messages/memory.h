#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

namespace allstep::detail::messages {

/// Zeroed memory, in huge pages if it is large and the system has them. MPI pins every page of a
/// large message, which is then much less work.
inline std::shared_ptr<std::byte> message_memory(std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const std::size_t alignment = bytes >= kHugePage / 4 ? kHugePage : 64;
  const std::size_t rounded = (bytes + alignment - 1) / alignment * alignment;
  void* data = std::aligned_alloc(alignment, std::max(rounded, alignment));
  if (data == nullptr) throw std::bad_alloc();
  if (alignment == kHugePage) ::madvise(data, rounded, MADV_HUGEPAGE);
  std::memset(data, 0, bytes);
  return {static_cast<std::byte*>(data), std::free};
}

}  // namespace allstep::detail::messages
