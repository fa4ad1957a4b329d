// How the suite reaches MPI, and what only that backend has to show.

#include <mpi.h>

#include <atomic>
#include <cstring>

#include "collectives/mpi/plugin.h"
#include "collectives/store_gather.h"
#include "tests/collectives/expect_error.h"
#include "tests/collectives/rig.h"

namespace {
std::atomic<bool> misaddress_sends = false;
}

// MPI's profiling interface lets a program step in. A rank that does not exist draws a real error.
int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm channel,
              MPI_Request* request) {
  return PMPI_Isend(data, count, type, misaddress_sends ? 1 << 20 : peer, tag, channel, request);
}

namespace allstep::test {
namespace {

Variant variant(const std::string& name, detail::messages::Options options) {
  return {name, [=](detail::Store& /*store*/, Seconds timeout) mutable {
            options.timeout = timeout;
            return host_rig(allstep_mpi_plugin()->join(Seconds(60))->connect(options));
          }};
}

class Mpi : public RankTest {};

TEST_P(Mpi, ItsStoreTakesLongValuesAndKeysInAnyOrder) {
  const auto world = allstep_mpi_plugin()->join(Seconds(60));
  const auto values = exchange_values(*world, rank(), size(), "long", Bytes(300'000, char(rank())));
  for (int peer = 0; peer < size(); ++peer) EXPECT_TRUE(values[peer] == Bytes(300'000, char(peer)));
  if (rank() == 1) {
    world->set("first", "1");
    world->set("second", "2");
  }
  EXPECT_EQ(world->get("second", 1), "2");
  EXPECT_EQ(world->get("first", 1), "1");
}

TEST_P(Mpi, AnErrorIsReturnedAndExplainedOnAllRanks) {
  const auto rig = connect();
  misaddress_sends = rank() == 1;
  expect_error<Error>([&] { rig->communicator().barrier("sync")->wait(); },
                      {"rank 1: MPI cannot send to rank 0", "MPI_ERR_RANK", "\"sync\" at ",
                       rank() == 1 ? "mpi_test.cpp" : "(caused by rank 1)"});
  misaddress_sends = false;
  meet();
}

TEST_P(Mpi, CountsBeyondTwoToTheThirtyFirst) {
  constexpr std::size_t kCount = (std::size_t{1} << 31) + 4'099;
  const auto rig = connect(Seconds(300));
  const std::shared_ptr<char[]> memory(new char[kCount]);
  std::memset(memory.get(), rank() + 1, kCount);
  memory[kCount - 1] = 50;
  rig->communicator()
      .all_reduce({memory.get(), kCount, DataType::Int8, memory}, ReduceOp::Sum)
      ->wait();
  EXPECT_EQ(memory[0], size() * (size() + 1) / 2);
  EXPECT_EQ(std::memcmp(memory.get(), memory.get() + 1, kCount - 2), 0);
  EXPECT_EQ(memory[kCount - 1], 50 * size());
}

INSTANTIATE_TEST_SUITE_P(, Mpi, testing::Values(mpi_variants().front()),
                         testing::PrintToStringParamName());

}  // namespace

std::vector<Variant> mpi_variants() {
  const detail::messages::Options two_levels{.piece_bytes = 9'000,
                                             .hosts = kUnevenHosts,
                                             .compression = detail::messages::Compression::On};
  return {variant("mpi", {}), variant("mpi_two_levels", two_levels)};
}

}  // namespace allstep::test
