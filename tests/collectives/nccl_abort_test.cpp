// How the NCCL backend aborts when CUDA blocks, and what an abort does to peers and to later
// starts.

#include <barrier>
#include <cstdlib>

#include "common/host.h"
#include "tests/collectives/emulator/emulated_rank.h"
#include "tests/collectives/expect_error.h"

namespace allstep::test {
namespace {

using detail::Buffer;
using detail::Seconds;
using detail::nccl::OwnedStream;

/// Rank 1 never comes, so rank 0's kernel is stuck, and `fill` then blocks on a full launch queue.
void expect_timeout_though_blocked(
    const std::function<void(EmulatedRank&, detail::Communicator&, detail::Work&)>& fill) {
  std::barrier both(2);
  const auto short_queue = [](int) { return EmulatorOptions{.launch_queue = 8}; };
  run_emulated_ranks(2, short_queue, [&](EmulatedRank& rank) {
    const auto communicator = rank.connect(Seconds(1));
    if (rank.rank == 0) {
      expect_error<PeerError>(
          [&] {
            const auto stuck = communicator->barrier("stuck");
            fill(rank, *communicator, *stuck);
            EXPECT_EQ(rank.emulator->record().endings, std::vector<std::string>{"abort"});
            communicator->throw_if_failed();
          },
          {"timeout", "for rank 1 in #1 barrier \"stuck\""});
    }
    both.arrive_and_wait();
  });
}

TEST(NcclAbort, ComesThoughStartingACollectiveBlocks) {
  expect_timeout_though_blocked([](EmulatedRank&, detail::Communicator& communicator, auto&) {
    for (int call = 0; call < 100; ++call) static_cast<void>(communicator.barrier());
  });
}

TEST(NcclAbort, ComesThoughOrderingAStreamBlocks) {
  expect_timeout_though_blocked([](EmulatedRank&, auto&, detail::Work& stuck) {
    for (int call = 0; call < 100; ++call) stuck.order_before(nullptr);
  });
}

TEST(NcclAbort, ComesThoughTheProgramsOwnLaunchBlocksEventQueries) {
  expect_timeout_though_blocked([](EmulatedRank& rank, auto&, detail::Work& stuck) {
    stuck.order_before(nullptr);
    const auto event = rank.gpu.make_event();
    for (int call = 0; call < 100; ++call) rank.emulator->event_record(event.get(), nullptr);
  });
}

void block_on_a_gpu_that_is_stuck_in_other_work() {
  run_emulated_ranks(1, {}, [](EmulatedRank& rank) {
    const auto communicator = rank.connect(Seconds(1));
    const OwnedStream stream = rank.gpu.make_stream();
    const Gate never_opened(stream);
    Buffer bucket = floats(rank, stream, 4);
    bucket.producers = {stream.get()};
    communicator->all_reduce(bucket, ReduceOp::Sum)->order_before(stream.get());
    rank.emulator->stream_synchronize(stream.get());
  });
}

TEST(NcclAbort, EndsTheProcessIfItDoesNotReturn) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(block_on_a_gpu_that_is_stuck_in_other_work(), testing::ExitedWithCode(1),
              "error: the process exits.*GPU is stuck.*timeout.*#1 all_reduce");
}

/// Rank 2 never comes to a sum, and rank 0 gives up first. Returns the flag that rank 1 has queued
/// behind that sum.
float flag_of_a_peer(const std::function<void(EmulatedRank&, const Buffer&)>& give_up) {
  float flag_seen = -1;
  std::barrier all(3);
  run_emulated_ranks(3, {}, [&](EmulatedRank& rank) {
    const OwnedStream stream = rank.gpu.make_stream();
    const Buffer bucket = floats(rank, stream, 4);
    if (rank.rank == 0) {
      give_up(rank, bucket);
      return all.arrive_and_wait();
    }
    const auto communicator = rank.connect();
    if (rank.rank == 1) {
      const Buffer flag = floats(rank, stream, 1);
      const auto work = communicator->all_reduce(bucket, ReduceOp::Sum);
      work->order_before(stream.get());
      communicator->write_failure_flag(flag, stream.get());
      stream->mark().wait();
      flag_seen = *static_cast<float*>(flag.data);
      EXPECT_THROW(work->wait(), PeerError);
    }
    all.arrive_and_wait();
  });
  return flag_seen;
}

TEST(NcclAbort, APeerHasRaisedItsFlagBeforeItsKernelEndsWithStaleData) {
  const auto times_out = [](EmulatedRank& rank, const Buffer& bucket) {
    EXPECT_THROW(rank.connect(Seconds(1))->all_reduce(bucket, ReduceOp::Sum)->wait(), PeerError);
  };
  const auto unwinds = [](EmulatedRank& rank, const Buffer& bucket) {
    const auto throws = [&] {
      const auto communicator = rank.connect();
      static_cast<void>(communicator->all_reduce(bucket, ReduceOp::Sum));
      throw std::runtime_error("the program's own");
    };
    EXPECT_THROW(throws(), std::runtime_error);
  };
  EXPECT_EQ(flag_of_a_peer(times_out), 1);
  EXPECT_EQ(flag_of_a_peer(unwinds), 1);
}

TEST(NcclAbort, APeerThatComesAfterItDoesNotTakeStaleDataForAResult) {
  std::barrier both(2);
  run_emulated_ranks(2, {}, [&](EmulatedRank& rank) {
    auto communicator = rank.connect(Seconds(1));
    if (rank.rank == 1) both.arrive_and_wait();
    EXPECT_THROW(communicator->barrier()->wait(), PeerError);
    communicator.reset();
    if (rank.rank == 0) both.arrive_and_wait();
  });
}

/// A store of a job with --min-ranks.
class ElasticStore final : public detail::Store {
 public:
  explicit ElasticStore(Store& store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override { store_.set(key, value); }
  std::string get(const std::string& key, int writer) override { return store_.get(key, writer); }
  std::shared_ptr<const detail::AbortSignal> abort_signal() const override { return abort_signal_; }

  void dissolve() {
    std::exchange(abort_signal_, std::make_shared<detail::AbortSignal>())
        ->raise(std::make_exception_ptr(Error("dissolved")));
  }

 private:
  Store& store_;
  std::shared_ptr<detail::AbortSignal> abort_signal_ = std::make_shared<detail::AbortSignal>();
};

bool starts_again_after_an_abort() {
  bool started = false;
  const auto switched = [](int) { return EmulatorOptions{.nvswitches = true}; };
  run_emulated_ranks(1, switched, [&](EmulatedRank& rank) {
    ElasticStore store(rank.store);
    const auto connect = [&] { return detail::nccl::connect(rank.gpu, store, 0, 1, Seconds(60)); };
    auto old = connect();
    store.dissolve();
    while (old->is_aborting()) std::this_thread::sleep_for(Seconds(1e-3));
    try {
      started = connect() != nullptr;
    } catch (const detail::nccl::VendorError&) {
      started = false;
    }
  });
  return started;
}

TEST(NcclAbort, AJobThatCanRegroupRunsWithoutNvlinkSharpUnlessItsUserHasChosen) {
  constexpr const char* kVariable = "NCCL_NVLS_ENABLE";
  ::unsetenv(kVariable);
  run_emulated_ranks(1, {}, [](EmulatedRank& rank) { rank.connect(); });
  EXPECT_EQ(detail::environment_variable(kVariable), std::nullopt);
  EXPECT_TRUE(starts_again_after_an_abort());
  ::setenv(kVariable, "1", 1);
  EXPECT_FALSE(starts_again_after_an_abort());
  ::unsetenv(kVariable);
}

}  // namespace
}  // namespace allstep::test
