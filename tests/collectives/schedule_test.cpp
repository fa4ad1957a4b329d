// The schedules of a large job, with all its ranks in one thread.

#include "collectives/messages/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <random>

#include "tests/collectives/simulated_network.h"

namespace allstep::detail::messages {
namespace {

using Floats = std::vector<float>;

class SimulatedJob : public testing::TestWithParam<int> {
 protected:
  /// Gives each rank `count` numbers whose sum depends on its order. Returns how many ranks end.
  int run(Collective call, std::size_t count, int odd_one_out = -1) {
    std::vector<Collective> calls;
    inputs.assign(size, Floats(count));
    for (Floats& input : inputs) {
      for (float& number : input) number = 1 / static_cast<float>(random_() % 999 + 1);
    }
    outputs = inputs;
    for (int rank = 0; rank < size; ++rank) {
      call.buffer = {outputs[rank].data(), count, DataType::Float32};
      calls.push_back(call);
      if (rank == odd_one_out) calls.back().call.label = "another";
    }
    return network_.run(calls);
  }

  /// No rank sent more messages than `phases` of log N steps have.
  void expect_traffic(int phases, std::size_t bytes_a_rank) const {
    std::size_t bytes = 0;
    std::size_t messages = 0;
    for (const SimulatedTransport& transport : network_.transports) {
      messages = std::max(messages, transport.messages);
      bytes += transport.bytes;
    }
    EXPECT_LE(messages, phases * doublings);
    EXPECT_LE(bytes, bytes_a_rank * size);
  }

  Floats sum_in_rank_order() const {
    Floats sum(inputs[0].size());
    for (const Floats& input : inputs) std::ranges::transform(sum, input, sum.begin(), std::plus());
    return sum;
  }

  const int size = GetParam();
  const std::size_t doublings = std::bit_width(static_cast<unsigned>(size - 1));
  std::vector<Floats> inputs;
  std::vector<Floats> outputs;

 private:
  std::vector<std::string> hosts_of_eight() const {
    std::vector<std::string> hosts(size);
    for (int rank = 0; rank < size; ++rank) hosts[rank] = std::to_string(rank / 8);
    return hosts;
  }

  std::minstd_rand random_;
  SimulatedNetwork network_{hosts_of_eight(), std::size_t{128} << 10, Compression::Off};
};

TEST_P(SimulatedJob, SmallCollectivesTakeLogNMessages) {
  ASSERT_EQ(run({Operation::Barrier}, 0), size);
  expect_traffic(1, 0);

  for (const std::size_t count : {86, 1025}) {
    ASSERT_EQ(run({Operation::AllReduce}, count), size);
    EXPECT_EQ(std::ranges::count(outputs, sum_in_rank_order()), size);
    expect_traffic(2, std::max<std::size_t>(4 * count * (doublings / 2 + 2), 16 << 10));
  }

  ASSERT_EQ(run({.operation = Operation::Broadcast, .root = size - 2}, 99), size);
  EXPECT_EQ(std::ranges::count(outputs, inputs[size - 2]), size);
  expect_traffic(2, 2 * 4 * 99);

  ASSERT_EQ(run({Operation::AllGather}, size), size);
  Floats diagonal(size);
  for (int rank = 0; rank < size; ++rank) diagonal[rank] = inputs[rank][rank];
  EXPECT_EQ(std::ranges::count(outputs, diagonal), size);
  expect_traffic(1, 4 * size);

  ASSERT_EQ(run({Operation::ReduceScatter}, size), size);
  for (int rank = 0; rank < size; ++rank) diagonal[rank] = outputs[rank][rank];
  EXPECT_EQ(diagonal, sum_in_rank_order());
  expect_traffic(1, 2 * size * doublings);
}

TEST_P(SimulatedJob, AGatherSendsEachByteOnce) {
  const std::size_t part = size < 10 ? 70'000 : 2;
  std::vector<std::size_t> filled(size, 4 * part);
  filled[0] = 4;
  ASSERT_EQ(run({.operation = Operation::AllGather, .root = 3, .filled = filled}, size * part),
            size);
  Floats expected = inputs[3];
  for (int rank = 0; rank < size; ++rank) {
    std::copy_n(&inputs[rank][rank * part], filled[rank] / 4, &expected[rank * part]);
  }
  EXPECT_EQ(outputs[3], expected);
  expect_traffic(size < 10 ? 5 : 2, 4 * part);
}

TEST_P(SimulatedJob, NoRankEndsIfOneCallDiffers) {
  EXPECT_EQ(run({Operation::Broadcast}, 1, /*odd_one_out=*/size / 2), 0);
}

INSTANTIATE_TEST_SUITE_P(, SimulatedJob, testing::Values(5, 8, 13, 58, 64, 1024));

}  // namespace
}  // namespace allstep::detail::messages
