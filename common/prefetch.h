#pragma once

#include <cstddef>

namespace allstep::detail {

/// How far ahead of a pass over memory its lines are asked for.
inline constexpr std::size_t kPrefetchBytes = 1024;

/// Takes a cache line from whichever core has it, so that reading and then writing it costs one
/// transfer, not two. Any address will do.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  // The builtin gives a prefetch for reading unless the whole program is built for a newer CPU.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace allstep::detail
