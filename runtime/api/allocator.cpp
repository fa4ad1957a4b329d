#include <allstep/allocator.h>
#include <malloc.h>
#include <sys/mman.h>

#include <climits>
#include <cstdlib>

namespace allstep {

void tune_allocator() {
#ifdef __GLIBC__
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, INT_MAX);
  // Grows the heap by addresses that get huge pages once they are used, and cost nothing till then.
  constexpr std::size_t kBytes = std::size_t{1} << 30;
  if (void* room = std::aligned_alloc(std::size_t{2} << 20, kBytes)) {
    ::madvise(room, kBytes, MADV_HUGEPAGE);
    std::free(room);
  }
#endif
}

}  // namespace allstep
