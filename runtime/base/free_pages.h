#pragma once

#include <malloc.h>

#include <cstdint>

namespace allstep::detail {

/// Gives the system back the pages of freed memory, which glibc would keep. The top of the heap
/// stays, since tune_allocator() has asked for huge pages there.
inline void return_free_pages() {
#ifdef __GLIBC__
  ::malloc_trim(/*pad=*/PTRDIFF_MAX);
#endif
}

}  // namespace allstep::detail
