// Memory that the NCCL backend allocates and registers.

#include "collectives/shm/communicator.h"
#include "tests/collectives/emulator/emulated_rank.h"

namespace allstep::test {
namespace {

using detail::Allocation;
using detail::Buffer;
using detail::Communicator;
using detail::DataType;
using detail::nccl::OwnedStream;

constexpr std::size_t kBlockBytes = 4096;

/// Collective.
Allocation registered_block(EmulatedRank& rank, Communicator& device, const OwnedStream& stream) {
  const auto host = connect_shm(rank.store, rank.rank, rank.size);
  return device.allocate_registered(kBlockBytes, stream.get(), [&](bool own) {
    std::uint8_t all = own ? 1 : 0;
    host->all_reduce({&all, 1, DataType::UInt8}, ReduceOp::Min)->wait();
    return all != 0;
  });
}

bool holds_a_block(const EmulatedRank& rank) {
  return rank.emulator->record().live_bytes >= kBlockBytes;
}

TEST(NcclMemory, IsRegisteredAndOutlivesAnOrderlyEndOrAnAbort) {
  for (const bool aborts : {false, true}) {
    run_emulated_ranks(2, {}, [&](EmulatedRank& rank) {
      auto communicator = rank.connect();
      const OwnedStream stream = rank.gpu.make_stream();
      Allocation block = registered_block(rank, *communicator, stream);
      ASSERT_NE(block.data, nullptr);
      auto* const value = reinterpret_cast<float*>(block.data) + 100;
      *value = 2;
      communicator->all_reduce({value, 1, DataType::Float32}, ReduceOp::Sum)->wait();
      EXPECT_TRUE(rank.emulator->record().launches.back().kernel.registered);
      if (aborts && rank.rank == 0) {
        EXPECT_THROW(communicator->barrier()->wait(), PeerError);
      }
      communicator.reset();
      EXPECT_EQ(rank.emulator->record().endings.back(), aborts ? "abort" : "destroy");

      ASSERT_TRUE(holds_a_block(rank));
      float read_later = 0;
      stream->push([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        read_later = *value;
      });
      block.owner.reset();
      EXPECT_EQ(read_later, 4);
      EXPECT_FALSE(holds_a_block(rank));
    });
  }
}

TEST(NcclMemory, IsFreedWithoutAHostWaitOnceTheGpuIsPastItsLastUse) {
  run_emulated_ranks(2, {}, [](EmulatedRank& rank) {
    const auto communicator = rank.connect();
    const OwnedStream user = rank.gpu.make_stream();
    const OwnedStream other = rank.gpu.make_stream();
    Allocation block = registered_block(rank, *communicator, user);
    Buffer bucket = floats(rank, other, 4);
    bucket.producers = {other.get()};
    const auto sum = [&] { return communicator->all_reduce(bucket, ReduceOp::Sum); };

    Gate still_in_use(user);
    block.owner.reset();
    const auto first = sum();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    static_cast<void>(sum());
    EXPECT_TRUE(holds_a_block(rank));
    still_in_use.open();
    first->wait();
    sum()->wait();
    EXPECT_FALSE(holds_a_block(rank));
    EXPECT_EQ(rank.emulator->record().synchronizations, 0);
  });
}

TEST(NcclMemory, NoRankGetsAnyIfOneCannotAllocateOrRegister) {
  for (const EmulatorOptions& faulty : {EmulatorOptions{.mem_alloc_error = ncclUnhandledCudaError},
                                        EmulatorOptions{.register_error = ncclSystemError}}) {
    const auto options = [&](int rank) { return rank == 1 ? faulty : EmulatorOptions(); };
    run_emulated_ranks(3, options, [](EmulatedRank& rank) {
      const auto communicator = rank.connect();
      EXPECT_EQ(registered_block(rank, *communicator, rank.gpu.make_stream()).owner, nullptr);
      EXPECT_FALSE(holds_a_block(rank));
      communicator->barrier()->wait();
    });
  }
}

}  // namespace
}  // namespace allstep::test
