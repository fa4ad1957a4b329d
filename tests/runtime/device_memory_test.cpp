// Where weights lie on a device, and how many bytes an update and a save move there.

#include "runtime/checkpoint/pinned_copies.h"
#include "runtime/kernels/fingerprints.h"
#include "runtime/replica/replica_state.h"
#include "tests/runtime/harness.h"
#include "tests/standin/standin.h"

namespace testing_allstep {
namespace {

using allstep::Replica;
using allstep::Sharding;
using allstep::standin::Counter;

class DeviceMemory : public testing::Test {
 protected:
  static constexpr std::int64_t kTensors = 12;
  static constexpr std::int64_t kElements = 30'000;

  void SetUp() override {
    if (!allstep::standin::is_standin(device())) GTEST_SKIP() << "needs the stand-in device";
  }

  /// What a clipped AdamW update reads and writes, once the first steps have set its state up.
  static double bytes_per_parameter(at::ScalarType type, Sharding sharding) {
    Bag model;
    for (int index = 0; index < kTensors; ++index) {
      model.add("w" + std::to_string(index), at::ones({kElements}, on_device(type)));
    }
    Replica replica(world(), model, {.bucket_mb = 0.2});
    allstep::AdamW optimizer(replica, {.master_weights = type != at::kFloat}, sharding);
    std::int64_t bytes = 0;
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      replica.backward(at::cat(model.parameters()).square().sum(), 1);
      replica.clip_grad_norm(1);
      const Counter counter;
      optimizer.step();
      EXPECT_EQ(counter.host_waits(), 0);
      bytes = counter.bytes_moved();
    }
    const double per_parameter = static_cast<double>(bytes) / (kTensors * kElements);
    RecordProperty(std::string(c10::toString(type)) + (optimizer.sharded() ? "_sharded" : ""),
                   std::to_string(per_parameter));
    return per_parameter;
  }

  static void train(Replica& replica, allstep::Optimizer& optimizer, const Mlp& model) {
    Mlp reference;
    torch::optim::SGD stock(reference.parameters(), 0.1);
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      backward_on_share(replica, model, step);
      optimizer.step();
      stock.zero_grad();
      reference.loss(batch_of(step)).backward();
      stock.step();
    }
    EXPECT_TRUE(same_state(model, reference));
  }
};

TEST_F(DeviceMemory, AShardedUpdateMovesLittleMoreThanItsPartOfTheFusedOne) {
  constexpr double kFused = 28;  // Reads gradient, weight and two moments, and writes three.
  const double bytes = bytes_per_parameter(at::kFloat, Sharding::On);
  EXPECT_GE(bytes, 0.99 * kFused / world().size());
  EXPECT_LE(bytes, 1.2 * kFused / world().size());
}

TEST_F(DeviceMemory, MasterWeightsTakeOnePass) {
  EXPECT_NEAR(bytes_per_parameter(at::kBFloat16, Sharding::Off), 32, 0.1);
  EXPECT_NEAR(bytes_per_parameter(at::kHalf, Sharding::On), 32.0 / world().size(), 0.1);
}

TEST_F(DeviceMemory, AutoShardsUnlessAGraphMayHaveBoundTheWeights) {
  Mlp model;
  Replica replica(world(), model);
  EXPECT_EQ(allstep::SGD(replica).sharded(), world().size() > 1);
  std::optional<allstep::standin::LiveGraph> graph;
  if (is_last_rank()) graph.emplace();
  EXPECT_FALSE(allstep::SGD(replica).sharded());
}

TEST_F(DeviceMemory, WeightsStayWhereAGraphHasBoundThem) {
  for (const bool before_the_optimizer : {true, false}) {
    Mlp model;
    Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
    std::optional<allstep::standin::LiveGraph> graph;
    const void* bound = model["w1"].const_data_ptr();
    if (before_the_optimizer) graph.emplace();
    allstep::SGD optimizer(replica, {.lr = 0.1}, Sharding::On);
    if (!before_the_optimizer) {
      EXPECT_NE(std::exchange(bound, model["w1"].const_data_ptr()), bound);
      graph.emplace();
    }
    train(replica, optimizer, model);
    EXPECT_EQ(model["w1"].const_data_ptr(), bound);
  }
}

// That is how cuDNN packs the weights of an RNN. Here only one rank has done so.
TEST_F(DeviceMemory, WeightsThatShareAStorageStayInIt) {
  Mlp model;
  Tensor packed;
  if (is_last_rank()) {
    packed = at::cat({model["b1"].detach(), model["b2"].detach()});
    model["b1"].set_data(packed.narrow(0, 0, 19));
    model["b2"].set_data(packed.narrow(0, 19, 3));
  }
  Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
  allstep::SGD optimizer(replica, {.lr = 0.1}, Sharding::On);
  train(replica, optimizer, model);
  EXPECT_TRUE(!is_last_rank() || near(packed, at::cat({model["b1"], model["b2"]}), 0));
}

TEST_F(DeviceMemory, ASaveWaitsOnceForTensorsThatArePackedInPinnedMemory) {
  std::vector<Tensor> originals;
  std::size_t bytes = 0;
  for (int index = 0; index < 40; ++index) {
    bytes += originals.emplace_back(normal({index % 7, 1100}, index).t()).nbytes();
  }
  std::vector<Tensor> copies = originals;
  std::vector<Tensor*> places;
  places.reserve(copies.size());
  for (Tensor& copy : copies) places.push_back(&copy);
  const Counter counter;
  allstep::detail::PinnedCopies().take(places);
  EXPECT_EQ(counter.host_waits(), 1);
  std::map<const void*, std::size_t> blocks;
  for (std::size_t index = 0; index < copies.size(); ++index) {
    EXPECT_TRUE(copies[index].equal(originals[index].cpu()));
    blocks[copies[index].storage().data()] = copies[index].storage().nbytes();
  }
  std::size_t pinned = 0;
  for (const auto& [address, size] : blocks) pinned += std::bit_ceil(size);
  EXPECT_LE(pinned, bytes + bytes / 10);
}

TEST_F(DeviceMemory, ItsFingerprintSeesChangesThatKeepASum) {
  const auto hash = [](const std::vector<float>& values) {
    return allstep::detail::Fingerprints({at::tensor(values).to(device())}).of_all();
  };
  const std::uint64_t original = hash({1.5, 2.5, 3.5});
  EXPECT_EQ(hash({1.5, 2.5, 3.5}), original);
  EXPECT_NE(hash({2.5, 1.5, 3.5}), original);
  EXPECT_NE(hash({-1.5, 2.5, -3.5}), original);
}

TEST(BucketSizes, BetweenTheGpusOfOneHostTheyAreFewAndLarge) {
  using allstep::detail::Layout;
  constexpr int kMebibytes = 500;
  const std::vector<allstep::detail::Shape> shapes(kMebibytes,
                                                   {at::kFloat, {1 << 18}, {1}, 1 << 18});
  std::vector<int> order(kMebibytes);
  std::iota(order.begin(), order.end(), 0);
  const Layout fast(shapes, order, {.fast_link = true}, 8);
  EXPECT_LE(fast.buckets().size() + 6, Layout(shapes, order, {}, 8).buckets().size());
  for (std::size_t index = 0; index + 1 < fast.buckets().size(); ++index) {
    EXPECT_GE(fast.buckets()[index].bytes(), 8 << 20);
  }
}

}  // namespace
}  // namespace testing_allstep
