// What a step costs on a device, and what keeps it safe there without a wait.

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/replica/replica_state.h"
#include "tests/runtime/harness.h"
#include "tests/standin/standin.h"

namespace testing_allstep {
namespace {

using allstep::NonFinite;
using allstep::Replica;
using allstep::Sharding;
using allstep::standin::Counter;

class DeviceStep : public testing::Test {
 protected:
  void SetUp() override {
    if (device().is_cpu()) GTEST_SKIP() << "needs a device";
  }

  static Tensor loss_of(const Mlp& model, int step, bool overflows) {
    const Share share = uneven(23);
    const Tensor loss = model.loss(share.of(batch_of(step)).to(model["w1"].scalar_type()));
    return overflows && is_last_rank() ? loss * INFINITY : loss;
  }
};

class CountedStep : public testing::Test {
 protected:
  void SetUp() override {
    if (!allstep::standin::is_standin(device())) GTEST_SKIP() << "needs the stand-in device";
  }

  static Bag many(int tensors, at::ScalarType type) {
    Bag model;
    for (int index = 0; index < tensors; ++index) {
      model.add("w" + std::to_string(index), at::ones({20}, on_device(type)));
    }
    return model;
  }

  static Tensor loss_of(const std::vector<Tensor>& parameters) {
    return at::cat(parameters).square().mean();
  }
};

TEST_F(CountedStep, LaunchesFollowTheBucketsAndTheHostNeverWaits) {
  struct Case {
    int tensors;
    double bucket_mb;
    Sharding sharding;
    at::ScalarType type = at::kFloat;
  };
  for (const auto& [tensors, bucket_mb, sharding, type] :
       {Case{10, 25, Sharding::Off}, Case{10, 2e-4, Sharding::On}, Case{1000, 25, Sharding::Off},
        Case{1000, 0.01, Sharding::On}, Case{100, 5e-4, Sharding::Off, at::kBFloat16}}) {
    Bag model = many(tensors, type);
    const std::vector<Tensor> parameters = model.parameters();
    const Counter alone;
    torch::autograd::grad({loss_of(parameters)}, parameters);
    const std::int64_t forward_and_backward = alone.launches();

    Replica replica(world(), model, {.bucket_mb = bucket_mb});
    allstep::AdamW optimizer(replica, {.master_weights = type != at::kFloat}, sharding);
    // The first steps set state up, and each eighth samples the weights.
    for (int step = 0; step < 11; ++step) {
      const Counter counter;
      optimizer.zero_grad();
      replica.backward(loss_of(parameters), 1);
      replica.clip_grad_norm(0.01);
      optimizer.step();
      const auto buckets = std::ssize(replica.state()->reducer.exchange().layout().buckets());
      EXPECT_EQ(counter.host_waits(), 0) << tensors << " tensors, step " << step;
      if (step < 3) continue;
      constexpr int kForTheGlobalLoss = 3;  // To weigh it, and to sum it over the ranks.
      EXPECT_LE(counter.launches() - forward_and_backward - kForTheGlobalLoss, 6 * buckets + 20)
          << tensors << " tensors in " << buckets << " buckets, step " << step << ": "
          << testing::PrintToString(counter.operators());
    }
  }
}

TEST_F(CountedStep, LossScalingWaitsOnlyWhenAskedForTheOutcome) {
  Bag model = many(3, at::kFloat);
  const std::vector<Tensor> parameters = model.parameters();
  Replica replica(world(), model, {.loss_scaling = {{.initial = 1024, .growth_interval = 3}}});
  allstep::AdamW optimizer(replica);
  const Counter counter;
  for (int step = 0; step < 6; ++step) {
    optimizer.zero_grad();
    replica.backward(loss_of(parameters) * (step < 2 ? INFINITY : 1.0), 1);
    replica.clip_grad_norm(1);
    optimizer.step();
  }
  EXPECT_EQ(counter.host_waits(), 0);
  EXPECT_EQ(replica.skipped_steps(), 2);
  EXPECT_EQ(replica.loss_scale(), 512);
}

TEST_F(CountedStep, CapturingOneIsRefusedWithWhatWorks) {
  Bag model = many(1, at::kFloat);
  Replica replica(world(), model);
  allstep::SGD optimizer(replica);
  allstep::standin::GraphCapture capture;
  EXPECT_TRUE(
      throws([&] { replica.backward(loss_of(model.parameters()), 1); }, {"reduce-overhead"}));
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"reduce-overhead"}));
  EXPECT_TRUE(capture.end());
}

TEST_F(DeviceStep, SkippedAndClippedStepsLeaveTheTrajectoryOfOneProcess) {
  for (const Sharding sharding : {Sharding::On, Sharding::Off}) {
    for (const auto& [type, tolerance] : {std::pair(at::kDouble, kExact), {at::kFloat, 0x1p-18}}) {
      Mlp model;
      Mlp reference;
      model.to(type);
      reference.to(type);
      Replica replica(world(), model,
                      {.bucket_mb = kTinyBuckets, .loss_scaling = allstep::LossScaling()});
      allstep::AdamW ours(replica, {.lr = 0.01, .eps = 1e-3}, sharding);
      torch::optim::AdamW theirs(reference.parameters(),
                                 torch::optim::AdamWOptions(0.01).eps(1e-3));
      for (int step = 0; step < 7; ++step) {
        const bool overflows = step == 0 || step == 4;
        ours.zero_grad(step % 2 == 0);
        replica.backward(loss_of(model, step, overflows), uneven(23).weight());
        replica.clip_grad_norm(0.5);
        if (!overflows) {
          theirs.zero_grad();
          reference.loss(batch_of(step).to(type)).backward();
          torch::nn::utils::clip_grad_norm_(reference.parameters(), 0.5);
          if (sharding == Sharding::Off) {
            EXPECT_TRUE(same_gradients(model, reference, tolerance));
          }
          theirs.step();
        }
        ours.step();
      }
      EXPECT_TRUE(same_state(model, reference, tolerance)) << type;
    }
  }
}

TEST_F(DeviceStep, AnInfiniteGradientReachesNeitherTheWeightsNorACheckpoint) {
  const SharedFolder folder;
  Mlp model;
  Replica replica(world(), model);
  allstep::SGD optimizer(replica, {.lr = 0.1, .momentum = 0.9, .dampening = 0.5});
  allstep::Checkpoints checkpoints(world(), {folder.path()});
  checkpoints.track("model", replica);
  replica.backward(loss_of(model, 0, /*overflows=*/true), uneven(23).weight());
  optimizer.step();
  EXPECT_TRUE(same_state(model, Mlp(), 0));
  EXPECT_TRUE(throws([&] { checkpoints.save(1); },
                     {"step 1 ", "not finite on rank " + std::to_string(world().size() - 1)}));
  EXPECT_FALSE(checkpoints.resume());
}

TEST_F(DeviceStep, AStockOptimizerNeverSeesAnInfiniteGradient) {
  Mlp model;
  Replica replica(world(), model);
  EXPECT_TRUE(
      throws([&] { replica.backward(loss_of(model, 0, /*overflows=*/true), uneven(23).weight()); },
             {"step 1 ", "not finite on rank " + std::to_string(world().size() - 1)}));
  EXPECT_FALSE(model["w1"].grad().defined());
}

// The slots of the flags lie in gradients and in padding, and a model this small has both.
TEST_F(DeviceStep, TheFlagsInTheLastBucketNameEverySetOfRanksAndLeaveNoTrace) {
  for (const Sharding sharding : {Sharding::On, Sharding::Off}) {
    Bag model{{"w", {2}}};
    Replica replica(world(), model, {.non_finite = NonFinite::Skip});
    allstep::SGD optimizer(replica, {.lr = 0}, sharding);
    for (int set = (1 << world().size()) - 1; set >= 0; --set) {
      std::vector<int> ranks;
      for (int rank = 0; rank < world().size(); ++rank) {
        if ((set >> rank & 1) != 0) ranks.push_back(rank);
      }
      optimizer.zero_grad();
      const std::uint64_t calls = world().state().tensors().calls();
      replica.backward(model["w"].sum() * ((set >> world().rank() & 1) != 0 ? NAN : 1.0), 1);
      EXPECT_EQ(world().state().tensors().calls() - calls, world().size() > 1 ? 2 : 1)
          << "one bucket, and the loss";
      EXPECT_EQ(replica.last_step().non_finite_ranks, ranks);
      optimizer.step();
    }
    EXPECT_NEAR(replica.clip_grad_norm(10).item<double>(), std::sqrt(2), kExact);
  }
}

TEST_F(DeviceStep, TheCheckSeesGradientsFromAnotherStream) {
  const c10::impl::VirtualGuardImpl streams(device().type());
  const c10::Stream main = streams.getStream(device());
  const c10::Stream side = streams.getNewStream(device());
  const auto follow = [](const c10::Stream& later, const c10::Stream& earlier) {
    c10::Event event(device().type());
    event.record(earlier);
    event.block(later);
  };
  Bag model{{"here", {8}}, {"there", {8}}};
  Replica replica(world(), model, {.non_finite = NonFinite::Skip});
  for (int step = 0; step < 3; ++step) {
    model.zero_grad();
    follow(side, main);
    Tensor there;
    {
      const c10::StreamGuard guard(side);
      there = (model["there"] * (step == 2 ? INFINITY : 2.0)).sum();
    }
    follow(main, side);
    replica.backward(model["here"].sum() + there, 1);
    EXPECT_EQ(replica.last_step().non_finite_ranks.empty(), step < 2);
    if (step < 2) {
      EXPECT_TRUE(near(model["there"].grad(), at::full({8}, 2, on_device())));
    }
  }
  side.synchronize();
}

}  // namespace
}  // namespace testing_allstep
