#include "tests/collectives/emulator/fabric.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <cmath>
#include <cstring>
#include <span>
#include <thread>

#include "collectives/reduce.h"
#include "common/text.h"

namespace allstep::test {

using detail::DataType;
using detail::Operation;

namespace {

float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/// The addends of ncclAvg: each times one over `ranks`, which is first rounded to their type.
std::vector<std::byte> premultiplied(std::span<const std::byte> values, DataType type, int ranks) {
  std::vector<std::byte> scaled(values.begin(), values.end());
  const auto each = [&]<typename T>(T /*type*/, const auto& scale) {
    for (T& value : std::span(reinterpret_cast<T*>(scaled.data()), scaled.size() / sizeof(T))) {
      value = scale(value);
    }
  };
  const float factor = 1.0F / static_cast<float>(ranks);
  if (type == DataType::Float64) each(0.0, [&](double value) { return value * (1.0 / ranks); });
  if (type == DataType::Float32) each(0.0F, [&](float value) { return value * factor; });
  if (type == DataType::BFloat16) {
    each(std::uint16_t{0}, [&](std::uint16_t value) {
      return to_bfloat16(from_bfloat16(value) * from_bfloat16(to_bfloat16(factor)));
    });
  }
  return scaled;
}

}  // namespace

struct Fabric::Post {
  std::atomic<std::uint32_t> round;
  std::atomic<std::uint64_t> skipped;  ///< The number of the rank's last aborted kernel.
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

bool Fabric::is_cut_short() const {
  return stopped_ || std::any_of(posts_, posts_ + size_,
                                 [&](const Post& post) { return post.skipped >= kernels_; });
}

bool Fabric::meet() {
  if (is_cut_short()) return false;
  const std::uint32_t round = ++posts_[rank_].round;
  ::syscall(SYS_futex, &posts_[rank_].round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  constexpr timespec kNap{.tv_sec = 0, .tv_nsec = 5'000'000};
  for (int peer = 0; peer < size_; ++peer) {
    for (std::uint32_t seen = 0; !is_cut_short() && (seen = posts_[peer].round) < round;) {
      ::syscall(SYS_futex, &posts_[peer].round, FUTEX_WAIT, seen, &kNap, nullptr, 0);
    }
  }
  return !is_cut_short();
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
      while (!is_cut_short()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      return;
    }
    use(shown, offset, length);
    meet();
  }
}

void Fabric::run(const Kernel& kernel) {
  const std::size_t width = detail::size_of(kernel.type);
  const std::size_t bytes = kernel.count * width;
  const auto shape = detail::mix(detail::mix(bytes, kernel.root),
                                 int(kernel.operation) * 2 + int(kernel.registered));
  ++kernels_;
  const bool scatters =
      kernel.operation == Operation::ReduceScatter || kernel.operation == Operation::AllToAll;
  const int parts = scatters ? size_ : 1;
  for (int part = 0; part < parts; ++part) {
    const std::byte* source = kernel.send + part * bytes;
    std::vector<std::byte> scaled;
    if (kernel.averages && !stopped_) {
      scaled = premultiplied({source, bytes}, kernel.type, size_);
      source = scaled.data();
    }
    share(shape, source, bytes, [&](const auto& shown, std::size_t offset, std::size_t length) {
      if (scatters && part != rank_) return;
      std::byte* const target = kernel.receive + offset;
      if (kernel.operation == Operation::Broadcast) {
        std::memcpy(target, shown[kernel.root], length);
      } else if (kernel.operation == Operation::AllGather ||
                 kernel.operation == Operation::AllToAll) {
        for (int peer = 0; peer < size_; ++peer) {
          std::memcpy(target + peer * bytes, shown[peer], length);
        }
      } else {
        // NCCL rounds a sum to its type at each rank that it passes.
        std::memcpy(target, shown[0], length);
        for (int peer = 1; peer < size_; ++peer) {
          const std::array<const std::byte*, 2> pair{target, shown[peer]};
          detail::reduce(kernel.type, kernel.op, pair, {&target, 1}, length / width);
        }
      }
    });
  }
  if (aborted_) posts_[rank_].skipped = kernels_;
}

}  // namespace allstep::test
