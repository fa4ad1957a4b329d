#include <allstep/allocator.h>
#include <malloc.h>

#include <climits>

namespace allstep {

void tune_allocator() {
#ifdef __GLIBC__
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, INT_MAX);
#endif
}

}  // namespace allstep
