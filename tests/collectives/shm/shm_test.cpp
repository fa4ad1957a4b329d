// What the shared-memory backend promises beyond the conformance suite. Ranks are threads here, so
// that ThreadSanitizer can follow them.

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <future>
#include <random>

#include "collectives/reduce.h"
#include "collectives/shm/communicator.h"
#include "tests/collectives/folder_store.h"

namespace allstep::detail {
namespace {

namespace fs = std::filesystem;

void on_ranks(int ranks, const ShmOptions& options,
              const std::function<void(Communicator&)>& body) {
  const fs::path folder = fs::temp_directory_path() / ("allstep-shm-" + std::to_string(::getpid()));
  test::FolderStore store(folder);
  std::vector<std::future<void>> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.push_back(std::async(std::launch::async,
                                 [&, rank] { body(*connect_shm(store, rank, ranks, options)); }));
  }
  for (auto& thread : threads) EXPECT_NO_THROW(thread.get());
  fs::remove_all(folder);
}

std::vector<float> inputs_of(int rank, std::size_t count) {
  std::mt19937 random(rank);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

TEST(Shm, EightRanksSumInRankOrderOnEveryPath) {
  for (const bool spare_core : {false, true}) {
    on_ranks(8, {.timeout = Seconds(60), .staging_bytes = 4096, .spare_core = spare_core},
             [](Communicator& communicator) {
               for (const std::size_t count : {3, 30, 5001}) {
                 std::vector<float> expected = inputs_of(0, count);
                 for (int rank = 1; rank < 8; ++rank) {
                   std::ranges::transform(expected, inputs_of(rank, count), expected.begin(),
                                          std::plus());
                 }
                 const Allocation shared = communicator.allocate(count * sizeof(float), {});
                 // Ranks whose memory is of different kinds meet in the staging area.
                 for (const bool in_shared : {false, true, communicator.rank() % 2 == 0}) {
                   std::vector<float> values = inputs_of(communicator.rank(), count);
                   auto* data = in_shared ? reinterpret_cast<float*>(shared.data) : values.data();
                   std::memmove(data, values.data(), count * sizeof(float));
                   communicator.all_reduce({data, count, DataType::Float32}, ReduceOp::Sum)->wait();
                   EXPECT_EQ(std::vector(data, data + count), expected);
                 }
               }
             });
  }
}

TEST(Shm, MemoryIsPrivateReservedAndHasNoName) {
  on_ranks(2, {}, [](Communicator& communicator) {
    communicator.barrier()->wait();
    int files = 0;
    for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
      std::error_code gone;
      if (fs::read_symlink(entry, gone) != "/memfd:allstep (deleted)") continue;
      struct stat status{};
      ASSERT_EQ(::stat(entry.path().c_str(), &status), 0);
      EXPECT_EQ(status.st_mode & 0777, 0600);
      EXPECT_GE(status.st_blocks * 512, status.st_size);
      ++files;
    }
    EXPECT_EQ(files, 2);
    communicator.barrier()->wait();
  });
}

TEST(Shm, TooMuchMemoryIsRefusedOnAllRanksWhichThenGoOn) {
  on_ranks(3, {}, [](Communicator& communicator) {
    EXPECT_THROW(communicator.allocate(std::size_t{1} << 50, {}), Error);
    const Allocation memory = communicator.allocate(64, {});
    memory.data[0] = static_cast<std::byte>(communicator.rank() + 1);
    communicator.barrier()->wait();
    EXPECT_EQ(memory.peers.at(2)[0], std::byte{3});
  });
}

/// A 16-bit float with so many bits of fraction, decoded the slow and obvious way.
double decode(std::uint16_t bits, int fraction_bits) {
  const int top = (1 << (15 - fraction_bits)) - 1;
  const int exponent = (bits & 0x7fff) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const double magnitude = exponent == top
                               ? (fraction == 0 ? INFINITY : NAN)
                               : std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                                            std::max(exponent, 1) - top / 2 - fraction_bits);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

double round_to_even(double value, int fraction_bits) {
  if (!std::isfinite(value) || value == 0) return value;
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const int scale = std::max(std::ilogb(value), 1 - bias) - fraction_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -scale)), scale);
  return std::abs(rounded) >= std::ldexp(2, bias) ? std::copysign(INFINITY, value) : rounded;
}

TEST(Reduce, HalfTypesAreSummedInFloat32AndRoundedOnce) {
  constexpr std::size_t kCount = (1 << 16) + 3;
  for (const auto& [type, fraction_bits] :
       {std::pair(DataType::Float16, 10), {DataType::BFloat16, 7}}) {
    std::mt19937 random(1);
    std::array<std::vector<std::uint16_t>, 3> inputs;
    std::array<const std::byte*, 3> sources{};
    for (std::size_t rank = 0; rank < 3; ++rank) {
      for (std::size_t index = 0; index < kCount; ++index) {
        inputs[rank].push_back(rank == 0 ? index : index ^ (random() & 0x8fff));
      }
      sources[rank] = reinterpret_cast<const std::byte*>(inputs[rank].data());
    }
    std::vector<std::uint16_t> sums(kCount);
    reduce(type, ReduceOp::Sum, sources, std::array{reinterpret_cast<std::byte*>(sums.data())},
           kCount);
    for (std::size_t index = 0; index < kCount; ++index) {
      float sum = 0;
      for (const auto& input : inputs)
        sum += static_cast<float>(decode(input[index], fraction_bits));
      const double actual = decode(sums[index], fraction_bits);
      ASSERT_TRUE(std::isnan(sum) ? std::isnan(actual)
                                  : actual == round_to_even(sum, fraction_bits))
          << name_of(type) << ' ' << index << ": " << actual << " for " << sum;
    }
  }
}

TEST(Reduce, MinAndMaxKeepNanFromAnyRank) {
  const std::array<float, 2> left{NAN, 1};
  const std::array<float, 2> right{1, NAN};
  for (const ReduceOp op : {ReduceOp::Min, ReduceOp::Max}) {
    std::array<float, 2> result{};
    reduce(
        DataType::Float32, op,
        std::array{std::as_bytes(std::span(left)).data(), std::as_bytes(std::span(right)).data()},
        std::array{reinterpret_cast<std::byte*>(result.data())}, 2);
    EXPECT_TRUE(std::isnan(result[0]) && std::isnan(result[1]));
  }
}

}  // namespace
}  // namespace allstep::detail
