// Uneven shares, and epochs that are begun lazily.

#include "runtime/data/shares.h"

#include <ATen/CPUGeneratorImpl.h>
#include <sys/resource.h>

#include <chrono>
#include <cmath>
#include <deque>
#include <numeric>
#include <random>
#include <thread>

#include "runtime/comm/comm.h"
#include "runtime/data/samplers_in_use.h"
#include "tests/runtime/harness.h"
#include "tests/runtime/shares_of.h"

namespace testing_allstep {
namespace {

using allstep::DistributedSampler;
using allstep::SamplerOptions;
using Batch = DistributedSampler::Indices;

/// Each rank's shares of epoch 1, once they are seen to make up the batches of one process.
std::vector<std::vector<Batch>> dealt(int ranks, std::int64_t size, const SamplerOptions& options) {
  std::vector<std::vector<Batch>> shares;
  shares.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    shares.push_back(shares_of(rank, ranks, size, options, 1));
  }
  const auto batches = shares_of(0, 1, size, {.batch_size = options.batch_size}, 1);
  for (std::size_t step = 0; step < batches.size(); ++step) {
    Batch joined;
    for (const auto& own : shares) joined.insert(joined.end(), own[step].begin(), own[step].end());
    EXPECT_TRUE(std::ranges::is_permutation(joined, batches[step]));
  }
  return shares;
}

TEST(Shares, TheOrderIsThatOfRandperm) {
  for (const std::int64_t size : {1, 2, 33, 1000}) {
    for (const std::uint64_t seed : {std::uint64_t{0}, std::uint64_t{1} << 40, UINT64_MAX}) {
      Batch order;
      for (const Batch& batch : shares_of(0, 1, size, {.batch_size = 70, .seed = seed}, 2)) {
        order.insert(order.end(), batch.begin(), batch.end());
      }
      const at::Generator generator = at::detail::createCPUGenerator(seed + 2);
      EXPECT_TRUE(at::tensor(order).equal(at::randperm(size, generator, at::kLong)));
    }
  }
}

TEST(Shares, AHugeEpochBeginsWithoutTouchingItsMemory) {
  const auto page_faults = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt;
  };
  const auto before = page_faults();
  const DistributedSampler sampler(world(), 100'000'000, {.batch_size = 8L * world().size()});
  EXPECT_EQ((*sampler.begin()).size(), 8);
  EXPECT_LT(page_faults() - before, 150);  // The whole order has 190 pages even if they are huge.
}

TEST(Shares, FixedOnesSplitTheSameBatches) {
  const auto shares = dealt(4, 29, {.batch_size = 12, .shares = {80, 0, 40, 40}});
  for (const auto& [rank, count] : {std::pair(0, 6), {1, 0}, {2, 3}, {3, 3}}) {
    EXPECT_EQ(shares[rank][0].size(), count);
  }
  EXPECT_EQ(dealt(3, 29, {.batch_size = 8, .shares = {5, 5, 5}}), dealt(3, 29, {.batch_size = 8}));
}

TEST(Shares, CostsAreSpreadInProportion) {
  std::mt19937 random(1);
  std::vector<double> lengths(640);
  for (double& length : lengths) length = std::pow(random() % 30, 2);
  const auto shares =
      dealt(3, 640, {.batch_size = 64, .shares = {1, 1, 2}, .costs = at::tensor(lengths)});
  for (int step = 0; step < 10; ++step) {
    std::vector<double> loads(3);
    for (int rank = 0; rank < 3; ++rank) {
      for (const std::int64_t index : shares[rank][step]) loads[rank] += lengths[index];
    }
    loads = allstep::detail::in_proportion_to(loads);
    EXPECT_NEAR(loads[0], 0.25, 0.005);
    EXPECT_NEAR(loads[2], 0.5, 0.005);
  }
  EXPECT_EQ(dealt(3, 9, {.batch_size = 9, .costs = at::zeros({9})})[2][0].size(), 3);
}

TEST(Shares, BadOptionsAreNamed) {
  const auto refuses = [](const SamplerOptions& options, const std::string& words) {
    return throws([&] { DistributedSampler(*world().split(world().rank()), 3, options); }, {words});
  };
  EXPECT_TRUE(refuses({.shares = {1, 1}}, "each of the 1 ranks"));
  EXPECT_TRUE(refuses({.shares = {0}}, "not all 0"));
  EXPECT_TRUE(refuses({.shares = {-1}}, "are -1"));
  EXPECT_TRUE(refuses({.costs = at::ones({2})}, "each of the 3 samples"));
  EXPECT_TRUE(refuses({.costs = at::tensor({1.0F, NAN, 1.0F})}, "sample 1 is nan"));
}

TEST(Shares, MoveTowardsTheSpeedsWithinTheirBounds) {
  using allstep::detail::rebalanced;
  using Shares = allstep::detail::Shares;
  const Shares even(4, 0.25);
  const auto settled = [&](const Shares& speeds) {
    Shares shares = even;
    for (int review = 0; review < 20; ++review) shares = rebalanced(shares, even, speeds, 0.02);
    return shares;
  };
  EXPECT_NEAR(rebalanced(even, even, Shares{1, 3, 3, 3}, 0.02)[0], 0.175, 1e-9);
  EXPECT_NEAR(settled({1, 3, 3, 3})[0], 0.1, 0.003);
  EXPECT_NEAR(settled({1e-9, 1, 1, 1})[0], 0.02, 0.0006);
  EXPECT_NEAR(settled({100, 1, 1, 1})[0], 0.5, 0.015);
  EXPECT_NEAR(settled({0, 1, 1, 2})[0], 0.25, 1e-9);
  EXPECT_EQ(settled({1, 1.02, 0.99, 1}), even);
  EXPECT_EQ(settled({0, 0, 0, 0}), even);
}

TEST(Shares, FollowTheRanksInMidEpoch) {
  const allstep::Group group = *world().split(0);
  std::vector<double> shares(group.size());
  std::iota(shares.begin(), shares.end(), 1);
  const DistributedSampler sampler(group, 60, {.batch_size = 20, .seed = 0, .shares = shares});
  auto pass = sampler.begin();
  if (group.size() == 1 || group.rank() == 0) return;
  std::vector<int> ids(group.size() - 1);
  std::iota(ids.begin(), ids.end(), 1);
  allstep::detail::SamplersInUse::of(group.state()).follow({group.rank() - 1, ids});
  shares.erase(shares.begin());
  EXPECT_EQ(*++pass, shares_of(group.rank() - 1, group.size() - 1, 60,
                               {.batch_size = 20, .shares = shares}, 0)[1]);
}

TEST(Shares, StateForEachSampleIsSplitAsTheyAre) {
  const SharedFolder folder;
  const auto job = [&](double last_share, bool saves) {
    std::vector<double> shares(world().size(), 1);
    shares.back() = last_share;
    const DistributedSampler sampler(world(), 17,
                                     {.batch_size = 17, .shuffle = false, .shares = shares});
    const Tensor own = at::tensor(sampler.epoch(0)[0]).to(device());
    Tensor state = saves ? own : Tensor();
    allstep::Checkpoints checkpoints(world(), {folder.path()});
    checkpoints.track_per_sample("state", state, 0);
    checkpoints.resume();
    EXPECT_TRUE(near(state, own, 0));
    checkpoints.save(1);
    checkpoints.wait();
    const DistributedSampler moving(world(), 17, {.batch_size = 17, .balance = true});
    EXPECT_TRUE(throws([&] { checkpoints.save(2); }, {"fixed shares"}));
    allstep::gather(world(), 0);
  };
  job(3, /*saves=*/true);
  job(0.5, /*saves=*/false);
}

TEST(Shares, BalanceSparesASlowRankAndKeepsTheWeights) {
  const Tensor data = normal({480, 6}, 1);
  const SamplerOptions options{
      .batch_size = 30, .seed = 0, .balance = true, .check_read_ahead = false};
  Mlp model;
  Mlp reference;
  allstep::Replica replica(world(), model);
  torch::optim::SGD optimizer(model.parameters(), 0.05);
  torch::optim::SGD plain(reference.parameters(), 0.05);
  const auto rows = [&](const Batch& batch) { return data.index({at::tensor(batch, at::kLong)}); };

  DistributedSampler sampler(world(), 480, options);
  const auto batches = shares_of(0, 1, 480, {.batch_size = 30}, 0);
  // Each rank reads ahead by another amount.
  std::deque<Batch> ahead;
  auto pass = sampler.begin();
  for (const Batch& batch : batches) {
    std::thread([&] {
      for (; std::ssize(ahead) <= world().rank() && pass != DistributedSampler::end(); ++pass) {
        ahead.push_back(*pass);
      }
    }).join();
    const Batch share = ahead.front();
    ahead.pop_front();
    if (is_last_rank() && replica.steps() < 9)
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    optimizer.zero_grad();
    replica.backward(model.loss(rows(share)), static_cast<double>(share.size()));
    optimizer.step();
    plain.zero_grad();
    reference.loss(rows(batch)).backward();
    plain.step();
    if (world().size() > 1 && is_last_rank() && &batch == &batches.back()) {
      EXPECT_LT(share.size(), 30 / world().size());
    }
  }
  EXPECT_TRUE(same_state(model, reference));

  const SharedFolder folder;
  DistributedSampler resumed(world(), 480, options);
  for (DistributedSampler* tracked : {&sampler, &resumed}) {
    allstep::Checkpoints checkpoints(world(), {folder.path()});
    checkpoints.track("sampler", *tracked);
    if (!checkpoints.resume()) checkpoints.save(16);
    checkpoints.wait();
  }
  EXPECT_EQ(resumed.shares(), sampler.shares());
}

}  // namespace
}  // namespace testing_allstep
