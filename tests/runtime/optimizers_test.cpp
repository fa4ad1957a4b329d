#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

namespace optim = torch::optim;
using allstep::Replica;
using allstep::Sharding;

using MakeOurs = std::function<std::unique_ptr<allstep::Optimizer>(Replica&, Mlp&, Sharding)>;
using MakeTheirs = std::function<std::unique_ptr<optim::Optimizer>(Mlp&)>;

struct Eventful : Mlp {
  Eventful() {
    add("sometimes", normal({3}, 1));
    add("never", normal({70}, 2));
    add("thawed", normal({130}, 3)).requires_grad_(false);
  }

  Tensor loss_at(int step, const Tensor& x) const {
    const Tensor extra = (*this)["thawed"].square().mean() * x.mean();
    return loss(x) + extra + (step % 3 == 1 ? (*this)["sometimes"].square().sum() : at::zeros({}));
  }
};

/// With a schedule, clipping, unused and thawed parameters, and gradients of two steps added up.
void expect_like_pytorch(const MakeOurs& make_ours, const MakeTheirs& make_theirs) {
  for (const Path path : kPaths) {
    const allstep::Group group = connect(path);
    for (const Sharding sharding : {Sharding::On, Sharding::Off}) {
      Eventful model;
      Eventful reference;
      Replica replica(group, model, {.bucket_mb = 5 * kTinyBuckets});
      const auto ours = make_ours(replica, model, sharding);
      const auto theirs = make_theirs(reference);
      optim::StepLR our_schedule(*ours, 3, 0.5);
      optim::StepLR their_schedule(*theirs, 3, 0.5);
      for (int step = 0; step < 14; ++step) {
        model["thawed"].requires_grad_(step >= 6);
        reference["thawed"].requires_grad_(step >= 6);
        const Share share = uneven(23, step);
        replica.backward(model.loss_at(step, share.of(batch_of(step))), share.weight());
        reference.loss_at(step, batch_of(step)).backward();
        for (int clips = step % 4 == 0 ? 0 : step % 3; clips > 0; --clips) {
          const double limit = step == 7 ? 1e3 : 0.5 * clips;
          EXPECT_NEAR(replica.clip_grad_norm(limit).item<double>(),
                      torch::nn::utils::clip_grad_norm_(reference.parameters(), limit), kExact);
        }
        if (step == 3 || step == 5 || step == 10) continue;
        for (optim::Optimizer* optimizer :
             {static_cast<optim::Optimizer*>(ours.get()), theirs.get()}) {
          optimizer->step();
          optimizer->zero_grad();
        }
        our_schedule.step();
        their_schedule.step();
      }
      EXPECT_EQ(ours->sharded(), sharding == Sharding::On);
      EXPECT_TRUE(same_state(model, reference)) << "path " << static_cast<int>(path);
    }
  }
}

template <typename Ours, typename Theirs, typename OurOptions, typename TheirOptions>
void expect_like(const OurOptions& ours, const TheirOptions& theirs) {
  expect_like_pytorch(
      [&](Replica& replica, Mlp& /*model*/, Sharding sharding) {
        return std::make_unique<Ours>(replica, ours, sharding);
      },
      [&](Mlp& model) { return std::make_unique<Theirs>(model.parameters(), theirs); });
}

TEST(Optimizers, Sgd) {
  using Options = allstep::SGDOptions;
  expect_like<allstep::SGD, optim::SGD>(Options{.lr = 0.1}, optim::SGDOptions(0.1));
  expect_like<allstep::SGD, optim::SGD>(
      Options{.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.01},
      optim::SGDOptions(0.1).momentum(0.9).dampening(0.2).weight_decay(0.01));
  expect_like<allstep::SGD, optim::SGD>(Options{.lr = 0.1, .momentum = 0.8, .nesterov = true},
                                        optim::SGDOptions(0.1).momentum(0.8).nesterov(true));
}

TEST(Optimizers, Adam) {
  expect_like<allstep::Adam, optim::Adam>(
      allstep::AdamOptions{.lr = 0.01, .beta1 = 0.8, .beta2 = 0.95, .weight_decay = 0.1},
      optim::AdamOptions(0.01).betas({0.8, 0.95}).weight_decay(0.1));
}

TEST(Optimizers, AdamWWithGroups) {
  const auto split = [](const Mlp& model, bool matrices) {
    std::vector<Tensor> chosen = model.parameters();
    std::erase_if(chosen, [&](const Tensor& p) { return (p.dim() == 2) != matrices; });
    return chosen;
  };
  expect_like_pytorch(
      [&](Replica& replica, Mlp& model, Sharding sharding) {
        const std::vector<allstep::ParameterGroup<allstep::AdamWOptions>> groups{
            {split(model, true), {}}, {split(model, false), {.lr = 0.02, .weight_decay = 0}}};
        return std::make_unique<allstep::AdamW>(replica, groups, sharding);
      },
      [&](Mlp& model) {
        auto optimizer = std::make_unique<optim::AdamW>(split(model, true));
        optimizer->add_param_group(
            {split(model, false),
             std::make_unique<optim::AdamWOptions>(optim::AdamWOptions(0.02).weight_decay(0))});
        return optimizer;
      });
}

TEST(Optimizers, Float32HalfTypesAndChannelsLast) {
  for (const auto& [type, epsilon] : {std::pair(at::kFloat, 0x1p-23), {at::kBFloat16, 0x1p-7}}) {
    const auto make = [type = type] {
      Bag model;
      model.add("w",
                normal({5, 3, 4, 7}, 1).tanh().to(type).contiguous(at::MemoryFormat::ChannelsLast));
      return model;
    };
    Bag model = make();
    Bag reference = make();
    Replica replica(world(), model);
    allstep::AdamW ours(replica, {.lr = 0.125}, Sharding::On);
    optim::AdamW theirs(reference.parameters(), 0.125);
    const Tensor slope = normal({5, 3, 4, 7}, 2).to(type);
    replica.backward((model["w"] * slope).sum(), is_last_rank() ? 1 : 0);
    ours.step();
    (reference["w"] * slope).sum().backward();
    theirs.step();
    EXPECT_TRUE(ours.sharded());
    EXPECT_TRUE(same_state(model, reference, 2 * epsilon)) << type;
  }
}

TEST(Sharding, MemoryPerRankFallsWithTheRanks) {
  Bag model{{"a", {300, 100}}, {"b", {100, 300}}};
  Replica replica(world(), model);
  allstep::AdamW optimizer(replica, {}, Sharding::On);
  replica.backward(model["a"].sum() + model["b"].sum(), 1);
  optimizer.step();
  EXPECT_NEAR(optimizer.state_bytes(), 2.0 * 60000 * sizeof(double) / world().size(), 1024);
}

TEST(Sharding, WithoutSharedMemoryAGradientCanBeZeroedAndMovedButNotRead) {
  Mlp model;
  Replica replica(connect(Path::Private), model);
  allstep::AdamW optimizer(replica, {}, Sharding::On);
  backward_on_share(replica, model, 0);
  const std::vector<std::string> advice{"sharded", "clip_grad_norm()"};
  EXPECT_TRUE(throws([&] { torch::nn::utils::clip_grad_norm_(model.parameters(), 1); }, advice));
  EXPECT_TRUE(throws([&] { torch::nn::utils::clip_grad_value_(model.parameters(), 1); }, advice));
  EXPECT_TRUE(throws([&] { optim::SGD(model.parameters(), 0.1).step(); }, advice));
  optimizer.step();
  EXPECT_EQ(model["w1"].grad().to(at::kFloat).sizes(), model["w1"].sizes());
  optimizer.zero_grad(/*set_to_none=*/false);
  EXPECT_TRUE(near(model["w1"].grad(), at::zeros_like(model["w1"])));
}

TEST(Sharding, OnSharedMemoryAStockClipWorks) {
  const OnCpus cpus;
  Mlp model;
  Mlp reference;
  Replica replica(world(), model);
  allstep::SGD ours(replica, {.lr = 0.1}, Sharding::On);
  optim::SGD theirs(reference.parameters(), 0.1);
  for (int step = 0; step < 4; ++step) {
    backward_on_share(replica, model, step);
    reference.loss(batch_of(step)).backward();
    EXPECT_NEAR(torch::nn::utils::clip_grad_norm_(model.parameters(), 0.5),
                torch::nn::utils::clip_grad_norm_(reference.parameters(), 0.5), kExact);
    ours.step();
    theirs.step();
    EXPECT_TRUE(same_gradients(model, reference));
    ours.zero_grad(step % 2 == 0);
    theirs.zero_grad(step % 2 == 0);
  }
  EXPECT_TRUE(same_state(model, reference));
}

TEST(Sharding, IsTheDefaultOnlyWhereItIsSafe) {
  const OnCpus cpus;
  Mlp model;
  Replica replica(world(), model);
  EXPECT_EQ(allstep::SGD(replica).sharded(), world().size() > 1);
  EXPECT_FALSE(allstep::SGD(replica, {{{model["w1"]}, {}}}).sharded());
  EXPECT_TRUE(throws([&] { allstep::SGD(replica, {{{model["w1"]}, {}}}, Sharding::On); },
                     {"lacks the trainable parameter b1"}));
  Bag aliased{{"a", {8}}};
  aliased.add("b", aliased["a"].detach().narrow(0, 2, 4));
  Replica with_alias(world(), aliased);
  EXPECT_FALSE(allstep::SGD(with_alias).sharded());
  Mlp other;
  Replica elsewhere(connect(Path::Private), other);
  EXPECT_FALSE(allstep::SGD(elsewhere).sharded());
}

TEST(Sharding, FollowsWeightsThatTheUserReplacesAndHandsOverToALaterOptimizer) {
  Mlp model;
  Mlp reference;
  Replica replica(world(), model);
  allstep::SGD earlier(replica, {}, Sharding::On);
  allstep::SGD ours(replica, {.lr = 0.1}, Sharding::On);
  EXPECT_TRUE(throws([&] { earlier.step(); }, {"replaced by a later one"}));
  optim::SGD theirs(reference.parameters(), 0.1);
  for (Mlp* net : {&model, &reference}) (*net)["w1"].set_data(normal({6, 19}, 5));
  backward_on_share(replica, model, 0);
  ours.step();
  reference.loss(batch_of(0)).backward();
  theirs.step();
  EXPECT_TRUE(same_state(model, reference));
}

TEST(Optimizers, RefuseBadOptionsAndGradientsThatWereNotReduced) {
  Mlp model;
  Replica replica(world(), model);
  EXPECT_TRUE(throws([&] { allstep::Adam(replica, {.lr = -1}); }, {"lr", "-1"}));
  EXPECT_TRUE(throws([&] { allstep::Adam(replica, {.beta2 = 1}); }, {"beta2", "below 1"}));
  EXPECT_TRUE(throws([&] { allstep::SGD(replica, {{{at::ones({2})}, {}}}); }, {"no parameter"}));
  for (const Sharding sharding : {Sharding::On, Sharding::Off}) {
    allstep::SGD optimizer(replica, {}, sharding);
    model.loss(batch_of(0)).backward();
    EXPECT_TRUE(throws([&] { optimizer.step(); }, {"this rank's alone", "optimizers_test.cpp:"}));
  }
}

}  // namespace
}  // namespace testing_allstep
