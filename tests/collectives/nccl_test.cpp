// The NCCL backend's use of streams, events and communicators, seen from inside the emulator.
// Ranks are threads.

#include <unistd.h>

#include <barrier>
#include <cstdlib>

#include "collectives/shm/communicator.h"
#include "common/text.h"
#include "tests/collectives/emulator/emulated_rank.h"
#include "tests/collectives/expect_error.h"

namespace allstep::test {
namespace {

using detail::Buffer;
using detail::DataType;
using detail::Seconds;
using detail::nccl::Gpu;
using detail::nccl::OwnedStream;
using Strings = std::vector<std::string>;
using namespace std::chrono_literals;

/// Two slow streams each write half of a bucket, and a third reads its sum. Returns what rank 0's
/// reader saw. Rank 0 makes three stream waits, of which the emulator forgets `forgotten_wait`.
std::vector<float> sum_as_a_reader_sees_it(int forgotten_wait, int polls_in_progress) {
  std::vector<float> seen;
  std::barrier both(2);
  const auto options = [&](int rank) {
    return EmulatorOptions{.polls_in_progress = polls_in_progress,
                           .forgotten_wait = rank == 0 ? forgotten_wait : 0};
  };
  run_emulated_ranks(2, options, [&](EmulatedRank& rank) {
    const auto communicator = rank.connect();
    const std::array streams{rank.gpu.make_stream(), rank.gpu.make_stream(),
                             rank.gpu.make_stream()};
    Buffer bucket = floats(rank, streams[2], 2);
    auto* const values = static_cast<float*>(bucket.data);
    std::array gates{Gate(streams[0]), Gate(streams[1])};
    for (const int half : {0, 1}) {
      streams[half]->push([=, &rank] { values[half] = float(rank.rank + 1 + 10 * half); });
      bucket.producers.push_back(streams[half].get());
    }
    const auto work = communicator->all_reduce(bucket, ReduceOp::Sum);
    work->order_before(streams[2].get());
    if (rank.rank == 0) streams[2]->push([&] { seen.assign(values, values + 2); });
    const auto read = streams[2]->mark();

    // The host has got here with both producers held, so nothing has blocked it.
    EXPECT_EQ(rank.emulator->record().synchronizations, 0);
    // Whatever does not wait for a producer gets the time to run ahead of it.
    const int held = rank.rank == 0 && forgotten_wait == 1 ? 0 : 1;
    if (rank.rank == 0 && forgotten_wait == 3) read.wait();
    gates[1 - held].open();
    if (rank.rank == 0 && forgotten_wait != 0) read.wait();
    if (forgotten_wait == 0) std::this_thread::sleep_for(30ms);
    gates[held].open();
    read.wait();
    work->wait();
    for (const auto& stream : streams) stream->mark().wait();
    both.arrive_and_wait();
  });
  return seen;
}

TEST(Nccl, RunsAfterEveryProducerAndBeforeTheReaderWithoutBlockingTheHost) {
  for (const int polls_in_progress : {0, 1, 25}) {
    EXPECT_EQ(sum_as_a_reader_sees_it(0, polls_in_progress), (std::vector<float>{3, 23}));
  }
}

TEST(Nccl, NoneOfItsEventWaitsIsSpare) {
  for (const int forgotten_wait : {1, 2, 3}) {
    EXPECT_NE(sum_as_a_reader_sees_it(forgotten_wait, 1), (std::vector<float>{3, 23}));
  }
}

TEST(Nccl, UsesOneUrgentStreamOnItsOwnGpuFromAnyThread) {
  run_emulated_ranks(3, {}, [](EmulatedRank& rank) {
    const auto communicator = rank.connect();
    const OwnedStream stream = rank.gpu.make_stream();
    Buffer bucket = floats(rank, stream, 4);
    bucket.producers = {nullptr};  // The default stream, which belongs to the current GPU.
    communicator->barrier()->wait();
    std::thread([&] { communicator->all_reduce(bucket, ReduceOp::Sum)->wait(); }).join();
    const auto launches = rank.emulator->record().launches;
    ASSERT_EQ(launches.size(), 2);
    EXPECT_EQ(launches[0].stream, launches[1].stream);
    EXPECT_EQ(launches[1].stream->device, rank.rank);
    EXPECT_EQ(launches[1].stream->priority, -5);
    EXPECT_EQ(launches[1].stream->flags, cudaStreamNonBlocking);
    EXPECT_EQ((*launches[1].after.begin())->device, rank.rank);
  });
}

TEST(Nccl, FreesBuffersInALaterCallAndReusesEventsThoughNobodyWaits) {
  run_emulated_ranks(2, {}, [](EmulatedRank& rank) {
    const auto communicator = rank.connect();
    const OwnedStream stream = rank.gpu.make_stream();
    for (int step = 0; step < 5; ++step) {
      Gate gate(stream);
      Buffer bucket = floats(rank, stream, 4);
      bucket.producers = {stream.get()};
      const std::weak_ptr<void> memory = bucket.owner;
      static_cast<void>(communicator->all_reduce(std::move(bucket), ReduceOp::Sum));
      EXPECT_FALSE(memory.expired());
      gate.open();
      for (int nap = 0; !memory.expired() && nap < 10'000; ++nap) {
        std::this_thread::sleep_for(1ms);
        communicator->throw_if_failed();
      }
      EXPECT_TRUE(memory.expired());
    }
    EXPECT_EQ(rank.emulator->record().live_events, 2);
  });
}

TEST(Nccl, LetsGoOfABufferOnceAllItsProducersHaveJoinedThoughTheGpuIsBehind) {
  run_emulated_ranks(2, {}, [](EmulatedRank& rank) {
    const auto communicator = rank.connect();
    const std::array streams{rank.gpu.make_stream(), rank.gpu.make_stream(),
                             rank.gpu.make_stream()};
    Gate gate(streams[0]);
    Buffer bucket = floats(rank, streams[0], 4);
    bucket.producers = {streams[0].get(), streams[1].get()};
    const std::weak_ptr<void> memory = bucket.owner;
    const auto work = communicator->all_gather(std::move(bucket));
    for (const int stream : {2, 1, 1, 0}) {
      EXPECT_FALSE(memory.expired());
      work->order_before(streams[stream].get());
    }
    EXPECT_TRUE(memory.expired());
    EXPECT_FALSE(work->poll());
    gate.open();
  });
}

TEST(Nccl, GathersFromAPartElsewhereAndAveragesIntoOneWithoutTouchingTheInput) {
  run_emulated_ranks(2, {}, [](EmulatedRank& rank) {
    const auto communicator = rank.connect();
    const OwnedStream stream = rank.gpu.make_stream();
    Buffer whole = floats(rank, stream, 2);
    const Buffer part = floats(rank, stream, 1);
    whole.own_part = part.data;
    auto* const all = static_cast<float*>(whole.data);
    auto* const own = static_cast<float*>(part.data);
    *own = float(rank.rank + 1);
    communicator->all_gather(whole)->wait();
    EXPECT_EQ(std::vector(all, all + 2), (std::vector<float>{1, 2}));
    all[rank.rank] = 10;
    whole.averaged = true;
    communicator->reduce_scatter(whole, ReduceOp::Sum)->wait();
    EXPECT_EQ(*own, rank.rank == 0 ? 5.5 : 6);
    EXPECT_EQ(all[rank.rank], 10);
    expect_error<Error>([&] { connect_shm(rank.store, rank.rank, 2)->all_gather(whole)->wait(); },
                        {"only a device's backend"});
  });
}

TEST(Nccl, AnAllToAllBringsEachRankAllCopiesOfItsPart) {
  run_emulated_ranks(3, {}, [](EmulatedRank& rank) {
    const auto communicator = rank.connect();
    const OwnedStream stream = rank.gpu.make_stream();
    Buffer parts = floats(rank, stream, 3);
    expect_error<Error>([&] { communicator->all_to_all(parts)->wait(); }, {"in place"});
    const Buffer copies = floats(rank, stream, 3);
    parts.own_part = copies.data;
    const auto own = static_cast<float>(rank.rank);
    std::ranges::copy(std::array{own, 10 + own, 20 + own}, static_cast<float*>(parts.data));
    communicator->all_to_all(parts)->wait();
    const auto* const received = static_cast<float*>(copies.data);
    EXPECT_EQ(std::vector(received, received + 3),
              (std::vector{10 * own, 10 * own + 1, 10 * own + 2}));
  });
}

TEST(Nccl, FinishesQueuedWorkAndThenFinalizes) {
  const auto slow = [](int) { return EmulatorOptions{.kernel_delay = 20ms}; };
  run_emulated_ranks(3, slow, [](EmulatedRank& rank) {
    const OwnedStream stream = rank.gpu.make_stream();
    const Buffer bucket = floats(rank, stream, 1);
    *static_cast<float*>(bucket.data) = 2;
    static_cast<void>(rank.connect()->all_reduce(bucket, ReduceOp::Sum));
    EXPECT_EQ(*static_cast<float*>(bucket.data), 6);
    EXPECT_EQ(rank.emulator->record().endings, (Strings{"finalize", "destroy"}));
  });
}

TEST(Nccl, AnAsynchronousErrorAbortsAllRanksAndIsNeverTakenForSuccess) {
  std::barrier both(2);
  run_emulated_ranks(2, {}, [&](EmulatedRank& rank) {
    auto communicator = rank.connect();
    const OwnedStream stream = rank.gpu.make_stream();
    Gate gate(stream);
    Buffer bucket = floats(rank, stream, 4);
    bucket.producers = {stream.get()};
    const auto work = communicator->all_reduce(bucket, ReduceOp::Sum, "bucket 0");
    both.arrive_and_wait();
    if (rank.rank == 1) rank.emulator->fail_asynchronously(ncclSystemError);
    gate.open();
    expect_error<Error>([&] { work->wait(); },
                        {"rank 1: NCCL cannot", "emulated system error: emulated detail",
                         "\"bucket 0\" at ", rank.rank == 0 ? "(caused by rank 1)" : "nccl_test"});
    EXPECT_THROW(work->order_before(stream.get()), Error);
    both.arrive_and_wait();
    communicator.reset();
    EXPECT_EQ(rank.emulator->record().endings, Strings{"abort"});
  });
}

TEST(Nccl, TheWatchdogFreesAHostThatIsBlockedOnTheGpuAndItsHostChannelFailsToo) {
  std::barrier both(2);
  run_emulated_ranks(2, {}, [&](EmulatedRank& rank) {
    const auto device = rank.connect(Seconds(0.5));
    const auto host = fail_together(connect_shm(rank.store, rank.rank, 2), device);
    host->barrier()->wait();
    if (rank.rank == 0) {
      const OwnedStream stream = rank.gpu.make_stream();
      device->all_reduce(floats(rank, stream, 4), ReduceOp::Sum)->order_before(stream.get());
      rank.emulator->stream_synchronize(stream.get());  // As Tensor::item() does.
      EXPECT_EQ(rank.emulator->record().endings, Strings{"abort"});
      expect_error<PeerError>([&] { host->barrier()->wait(); }, {"timeout", "(caused by rank 1)"});
    }
    both.arrive_and_wait();
  });
}

TEST(Nccl, WorkQueuedBehindAnAbortedCollectiveSeesTheFailureFlag) {
  std::barrier both(2);
  run_emulated_ranks(2, {}, [&](EmulatedRank& rank) {
    auto communicator = rank.connect();
    const OwnedStream stream = rank.gpu.make_stream();
    const auto flag_after_a_sum = [&] {
      communicator->all_reduce(floats(rank, stream, 4), ReduceOp::Sum)->order_before(stream.get());
      Buffer flag = floats(rank, stream, 1);
      *static_cast<float*>(flag.data) = 7;
      EXPECT_TRUE(communicator->write_failure_flag(flag, stream.get()));
      return flag;
    };
    const auto read = [&](const Buffer& flag) {
      stream->mark().wait();
      return *static_cast<float*>(flag.data);
    };
    EXPECT_EQ(read(flag_after_a_sum()), 0);
    const Buffer queued_in_good_faith = rank.rank == 0 ? flag_after_a_sum() : Buffer();
    both.arrive_and_wait();
    if (rank.rank == 1) return communicator.reset();
    EXPECT_EQ(read(queued_in_good_faith), 1);
    EXPECT_EQ(rank.emulator->record().synchronizations, 0);
  });
}

TEST(Nccl, NoThreadOfItsSpoilsACaptureBesideAPendingCollective) {
  run_emulated_ranks(1, {}, [](EmulatedRank& rank) {
    const auto communicator = rank.connect();
    const OwnedStream stream = rank.gpu.make_stream();
    Gate gate(stream);
    Buffer bucket = floats(rank, stream, 4);
    bucket.producers = {stream.get()};
    const auto work = communicator->all_reduce(bucket, ReduceOp::Sum);
    std::promise<void> seen_by_the_watchdog;
    work->then([&](const auto&) { seen_by_the_watchdog.set_value(); });
    const auto event = rank.gpu.make_event();
    // A thread that has not been through a Gpu::Scope.
    std::thread([&] {
      rank.emulator->begin_capture();
      EXPECT_FALSE(work->poll());
      gate.open();
      seen_by_the_watchdog.get_future().wait();
      EXPECT_EQ(rank.emulator->end_capture(), cudaSuccess);

      rank.emulator->begin_capture();
      EXPECT_EQ(rank.emulator->event_query(event.get()), cudaErrorStreamCaptureUnsupported);
      EXPECT_EQ(rank.emulator->end_capture(), cudaErrorStreamCaptureInvalidated);
    }).join();
    work->wait();
  });
}

TEST(Nccl, CommunicatorsOfOneGpuShareAStreamSoThatTheirKernelsNeverRunAtOnce) {
  run_emulated_ranks(3, {}, [](EmulatedRank& rank) {
    const auto whole = rank.connect();
    const auto first = whole->barrier();
    if (rank.rank == 0) return first->wait();
    detail::PrefixStore store({std::shared_ptr<void>(), &rank.store}, "part/", {1, 2});
    const auto part = detail::nccl::connect(rank.gpu, store, rank.rank - 1, 2, Seconds(60));
    EXPECT_EQ(part->members().id(), rank.rank);
    part->barrier()->wait();
    EXPECT_TRUE(first->poll());
    const auto launches = rank.emulator->record().launches;
    EXPECT_EQ(launches.at(0).stream, launches.at(1).stream);
  });
}

TEST(Nccl, AMismatchInTheVeryLastCollectiveIsStillReported) {
  testing::internal::CaptureStderr();
  run_emulated_ranks(2, {}, [](EmulatedRank& rank) {
    try {
      static_cast<void>(rank.connect()->barrier(rank.rank == 0 ? "one" : "other"));
    } catch (const MismatchError& error) {
      std::cerr << error.what();
    }
    EXPECT_EQ(rank.emulator->record().endings, Strings{"abort"});
  });
  expect_mentions(testing::internal::GetCapturedStderr(),
                  {"rank 0: #1 barrier \"one\"", "rank 1: #1 barrier \"other\""});
}

TEST(Nccl, SaysWhatToDoWithoutADriverOrAGpu) {
  const auto choose = [](const EmulatorOptions& options) {
    Gpu::for_local_rank(std::make_shared<Emulator>(options), 0);
  };
  expect_error<Error>([&] { choose({.driver_error = cudaErrorInsufficientDriver}); },
                      {"no working NVIDIA driver", "install one for CUDA", "or run on CPUs"});
  expect_error<Error>([&] { choose({.gpus = 0}); }, {"no GPU is visible", "or run on CPUs"});
}

TEST(Nccl, RefusesMoreRanksThanGpus) {
  run_emulated_ranks(
      3, [](int) { return EmulatorOptions{.gpus = 2}; },
      [](EmulatedRank& rank) {
        expect_error<Error>([&] { rank.connect(); },
                            {"more ranks than visible GPUs", "ranks 0 and 2", "one rank per GPU"});
      });
}

TEST(Nccl, RefusesDifferingVersions) {
  const auto options = [](int rank) { return EmulatorOptions{.nccl_version = 22809 + rank * 100}; };
  run_emulated_ranks(2, options, [](EmulatedRank& rank) {
    expect_error<Error>([&] { rank.connect(); }, {"has 2.28.9", "has 2.29.9", "the same torch"});
  });
}

TEST(Nccl, RefusesToBeMadeBlocking) {
  ::setenv("NCCL_COMM_BLOCKING", "1", 1);
  run_emulated_ranks(1, {}, [](EmulatedRank& rank) {
    expect_error<Error>([&] { rank.connect(); }, {"NCCL_COMM_BLOCKING", "unset it"});
  });
  ::unsetenv("NCCL_COMM_BLOCKING");
}

TEST(Nccl, ARendezvousThatDoesNotOpenIsNoFaultOfTheSetUp) {
  const auto options = [](int) { return EmulatorOptions{.unique_id_error = ncclSystemError}; };
  run_emulated_ranks(2, options, [](EmulatedRank& rank) {
    expect_error<PeerError>([&] { rank.connect(); }, {"open its rendezvous", "caused by rank 0"});
  });
}

TEST(Nccl, NamesSlurmsFlagWhenItHidesThePeersGpus) {
  ::setenv("SLURM_GPUS_PER_TASK", "1", 1);
  run_emulated_ranks(1, {}, [](EmulatedRank& rank) {
    const auto communicator = rank.connect();
    const OwnedStream stream = rank.gpu.make_stream();
    Gate gate(stream);
    Buffer bucket = floats(rank, stream, 4);
    bucket.producers = {stream.get()};
    const auto work = communicator->all_reduce(bucket, ReduceOp::Sum);
    rank.emulator->fail_asynchronously(ncclUnhandledCudaError);
    gate.open();
    expect_error<Error>([&] { work->wait(); }, {"--gpus-per-task hides", "--gpus-per-node"});
  });
  ::unsetenv("SLURM_GPUS_PER_TASK");
}

TEST(Emulator, RejectsWhatNcclForbids) {
  Emulator api({.polls_in_progress = 1});
  ncclUniqueId id{};
  api.get_unique_id(&id);
  ncclComm_t comm = nullptr;
  ncclConfig_t config{};
  EXPECT_EQ(api.comm_init(&comm, 1, id, 0, &config), ncclInvalidArgument);
  config = NCCL_CONFIG_INITIALIZER;
  EXPECT_EQ(api.comm_init(&comm, 1, id, 0, &config), ncclInvalidUsage);
  config.blocking = 0;
  ASSERT_EQ(api.comm_init(&comm, 1, id, 0, &config), ncclInProgress);

  void* memory = nullptr;
  api.malloc_async(&memory, 16, nullptr);
  auto* const device = static_cast<float*>(memory);
  const auto sum = [&](const float* send, float* receive, std::size_t count) {
    return api.all_reduce(send, receive, count, ncclFloat, ncclSum, comm, nullptr);
  };
  EXPECT_EQ(sum(device, device, 4), ncclInvalidArgument);  // Still in progress.
  for (auto state = ncclInProgress; state == ncclInProgress;)
    api.comm_get_async_error(comm, &state);
  float host = 0;
  EXPECT_EQ(sum(&host, &host, 1), ncclInvalidArgument);
  EXPECT_EQ(sum(device, device, 5), ncclInvalidArgument);
  EXPECT_EQ(sum(device, device + 1, 2), ncclInvalidArgument);
  EXPECT_EQ(api.broadcast(device, device, 1, ncclFloat, 1, comm, nullptr), ncclInvalidArgument);
  api.set_device(1);
  EXPECT_EQ(sum(device, device, 4), ncclInvalidArgument);
  EXPECT_EQ(api.comm_destroy(comm), ncclInvalidUsage);
  EXPECT_EQ(api.comm_abort(comm), ncclSuccess);
  EXPECT_EQ(api.comm_abort(comm), ncclInvalidArgument);
  api.free_async(memory, nullptr);
  EXPECT_EQ(api.record().violations.size(), 10);
}

}  // namespace
}  // namespace allstep::test
