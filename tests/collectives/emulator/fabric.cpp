#include "tests/collectives/emulator/fabric.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <thread>

#include "collectives/reduce.h"
#include "common/text.h"

namespace allstep::test {

using detail::Operation;

struct Fabric::Post {
  std::atomic<std::uint32_t> round;
  std::uint64_t shape;
  std::array<std::byte, std::size_t{512} << 10> data;
};

detail::FileDescriptor Fabric::create() {
  detail::FileDescriptor file(::memfd_create("emulated-nccl", MFD_CLOEXEC));
  if (::ftruncate(file.get(), kMostRanks * sizeof(Post)) != 0) detail::throw_errno("make a fabric");
  return file;
}

Fabric::Fabric(const std::string& path, int rank, int size) : rank_(rank), size_(size) {
  const detail::FileDescriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  void* memory =
      ::mmap(nullptr, size * sizeof(Post), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) detail::throw_errno("join the fabric at " + path);
  posts_ = static_cast<Post*>(memory);
  posts_[rank].round = 1;
}

Fabric::~Fabric() { ::munmap(posts_, size_ * sizeof(Post)); }

bool Fabric::all_have_joined() const {
  return std::all_of(posts_, posts_ + size_, [](const Post& post) { return post.round > 0; });
}

bool Fabric::meet() {
  if (stopped_) return false;
  const std::uint32_t round = ++posts_[rank_].round;
  ::syscall(SYS_futex, &posts_[rank_].round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  constexpr timespec kNap{.tv_sec = 0, .tv_nsec = 5'000'000};
  for (int peer = 0; peer < size_; ++peer) {
    for (std::uint32_t seen = 0; !stopped_ && (seen = posts_[peer].round) < round;) {
      ::syscall(SYS_futex, &posts_[peer].round, FUTEX_WAIT, seen, &kNap, nullptr, 0);
    }
  }
  return !stopped_;
}

template <typename Use>
void Fabric::share(std::uint64_t shape, const std::byte* source, std::size_t bytes,
                   const Use& use) {
  Post& own = posts_[rank_];
  std::vector<const std::byte*> shown(size_);
  for (int peer = 0; peer < size_; ++peer) shown[peer] = posts_[peer].data.data();
  for (std::size_t offset = 0; offset < bytes && !stopped_; offset += own.data.size()) {
    const std::size_t length = std::min(own.data.size(), bytes - offset);
    own.shape = shape;
    std::memcpy(own.data.data(), source + offset, length);
    if (!meet()) return;
    const auto differs = [&](const Post& post) { return post.shape != shape; };
    if (std::any_of(posts_, posts_ + size_, differs)) {
      while (!stopped_) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      return;
    }
    use(shown, offset, length);
    meet();
  }
}

void Fabric::run(const Kernel& kernel) {
  const std::size_t width = detail::size_of(kernel.type);
  const std::size_t bytes = kernel.count * width;
  const auto shape = detail::mix(detail::mix(bytes, kernel.root), int(kernel.operation));
  const int parts = kernel.operation == Operation::ReduceScatter ? size_ : 1;
  for (int part = 0; part < parts; ++part) {
    share(shape, kernel.send + part * bytes, bytes,
          [&](const auto& shown, std::size_t offset, std::size_t length) {
            std::byte* const target = kernel.receive + offset;
            if (kernel.operation == Operation::Broadcast) {
              std::memcpy(target, shown[kernel.root], length);
            } else if (kernel.operation == Operation::AllGather) {
              for (int peer = 0; peer < size_; ++peer) {
                std::memcpy(target + peer * bytes, shown[peer], length);
              }
            } else if (kernel.operation == Operation::AllReduce || part == rank_) {
              detail::reduce(kernel.type, kernel.op, shown, {&target, 1}, length / width);
            }
          });
  }
}

}  // namespace allstep::test
