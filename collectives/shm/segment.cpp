#include "collectives/shm/segment.h"

#include <allstep/error.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "common/text.h"

namespace allstep::detail::shm {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older C libraries do not define.

std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

std::size_t stride_for(std::size_t part_bytes, int ranks) {
  // Past the machine's memory, reserving would not fail but wake the OOM killer.
  struct sysinfo machine{};
  if (::sysinfo(&machine) == 0) {
    const std::size_t memory = (machine.totalram + machine.totalswap) * machine.mem_unit;
    if (part_bytes > memory / ranks) {
      throw Error(concat("cannot reserve ", part_bytes, " bytes of shared memory for each of ",
                         ranks, " ranks: this machine has ", memory));
    }
  }
  const std::size_t page = part_bytes >= kHugePage / 2 ? kHugePage : ::sysconf(_SC_PAGESIZE);
  return round_up(std::max<std::size_t>(part_bytes, 1), page);
}

/// Huge pages need the address to be aligned like the offset in the file.
std::byte* map_aligned(const FileDescriptor& file, std::size_t bytes) {
  void* space = ::mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (space == MAP_FAILED) throw_errno(concat("map ", bytes, " bytes of shared memory"));
  const auto address = reinterpret_cast<std::uintptr_t>(space);
  const std::size_t lead = round_up(address, kHugePage) - address;
  std::byte* base = static_cast<std::byte*>(space) + lead;
  if (::mmap(base, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
      MAP_FAILED) {
    ::munmap(space, bytes + kHugePage);
    throw_errno(concat("map ", bytes, " bytes of shared memory"));
  }
  if (lead > 0) ::munmap(space, lead);
  ::munmap(base + bytes, kHugePage - lead);
  return base;
}

}  // namespace

FileDescriptor Segment::create_file(std::size_t part_bytes, int ranks) {
  const std::size_t bytes = stride_for(part_bytes, ranks) * ranks;
  FileDescriptor file(::memfd_create("allstep", MFD_CLOEXEC));
  if (!file || ::fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 ||
      ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw_errno(concat("create ", bytes, " bytes of shared memory"));
  }
  return file;
}

Segment::Segment(const FileDescriptor& file, std::size_t part_bytes, int rank, int ranks)
    : stride_(stride_for(part_bytes, ranks)), bytes_(stride_ * ranks) {
  base_ = map_aligned(file, bytes_);
  // Each rank reserves its own part, which puts it on that rank's NUMA node.
  const auto reserve = [&](std::size_t offset, std::size_t bytes) {
    return ::fallocate(file.get(), 0, static_cast<off_t>(rank * stride_ + offset),
                       static_cast<off_t>(bytes)) == 0;
  };
  if (stride_ % kHugePage == 0) {
    // Only a wish: without huge pages, peers' memory costs more TLB misses. The kernel needs one
    // small page to make a huge one of, and would have to copy and free any more.
    for (std::size_t offset = 0; offset < stride_; offset += kHugePage) reserve(offset, 1);
    ::madvise(base_, bytes_, MADV_HUGEPAGE);
    ::madvise(part(rank), stride_, kCollapse);
  }
  while (!reserve(0, stride_)) {
    if (errno == EINTR) continue;
    ::munmap(base_, bytes_);
    throw_errno(concat("reserve ", stride_, " bytes of shared memory"));
  }
}

Segment::~Segment() { ::munmap(base_, bytes_); }

bool Segment::part_holds(int rank, const void* data, std::size_t bytes) const {
  const auto offset =
      reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(part(rank));
  return offset < stride_ && bytes <= stride_ - offset;
}

}  // namespace allstep::detail::shm
