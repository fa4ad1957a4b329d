// What a program may do to its model, gradients and generators around a step.

#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

using allstep::Replica;
using allstep::Sharding;

/// An Mlp under a replica beside one under plain LibTorch.
struct Twins {
  explicit Twins(std::optional<Sharding> sharding, Path path = Path::Shared)
      : replica(connect(path), model, {.bucket_mb = 5 * kTinyBuckets}),
        theirs(reference.parameters(), torch::optim::SGDOptions(0.05).momentum(0.5)) {
    if (sharding) {
      ours = std::make_unique<allstep::SGD>(replica, allstep::SGDOptions{0.05, 0.5}, *sharding);
    } else {
      ours = std::make_unique<torch::optim::SGD>(model.parameters(),
                                                 torch::optim::SGDOptions(0.05).momentum(0.5));
    }
  }

  void backward(int step) {
    backward_on_share(replica, model, step);
    reference.loss(batch_of(step)).backward();
  }

  void update() {
    for (torch::optim::Optimizer* optimizer :
         {ours.get(), static_cast<torch::optim::Optimizer*>(&theirs)}) {
      optimizer->step();
      optimizer->zero_grad();
    }
  }

  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      backward(step);
      update();
    }
  }

  void both(const std::function<void(Mlp&)>& habit) {
    habit(model);
    habit(reference);
  }

  Mlp model;
  Mlp reference;
  Replica replica;
  std::unique_ptr<torch::optim::Optimizer> ours;
  torch::optim::SGD theirs;
};

constexpr std::array<std::optional<Sharding>, 3> kModes{std::nullopt, Sharding::Off, Sharding::On};

TEST(Habits, ConvertingRestridingAndPenaltiesFollowOneProcess) {
  for (const Path path : kPaths) {
    for (const auto mode : kModes) {
      Twins twins(mode, path);
      for (int step = 0; step < 6; ++step) {
        if (step % 2 == 0)
          twins.both([](Mlp& net) { net["w1"].square().sum().mul(0.01).backward(); });
        twins.backward(step);
        if (step == 3) twins.both([](Mlp& net) { net["b2"].sum().backward(); });
        twins.update();
        twins.both([&](Mlp& net) {
          if (step == 2) net["w2"].set_data(net["w2"].detach().t().contiguous().t());
          for (const Tensor& parameter : net.parameters()) {
            const Tensor values = parameter.detach();
            parameter.set_data(values.to(at::kFloat));
            parameter.set_data(values.clone());
          }
        });
      }
      EXPECT_TRUE(same_state(twins.model, twins.reference));
    }
  }
}

TEST(Habits, TheReplicaFollowsANewParameterAndAnotherType) {
  Mlp model;
  Mlp reference;
  Replica replica(world(), model);
  backward_on_share(replica, model, 0);
  model.zero_grad();
  for (Mlp* net : {&model, &reference}) {
    net->add("gain", normal({}, 3));
    net->to(at::kFloat);
  }
  const Tensor x = batch_of(1).to(at::kFloat);
  const Share share = uneven(23);
  replica.backward(model.loss(share.of(x)) * model["gain"], share.weight());
  (reference.loss(x) * reference["gain"]).backward();
  EXPECT_TRUE(same_gradients(model, reference, 64 * 0x1p-23));
}

TEST(Habits, ARetainedGraphServesASecondStep) {
  Mlp model;
  Mlp reference;
  Replica replica(world(), model);
  const Share share = uneven(23);
  const Tensor output = model.forward(share.of(batch_of(0)));
  replica.backward_retaining_graph({{output.square().mean(), share.weight()}});
  replica.backward(output.abs().mean(), share.weight());
  const Tensor whole = reference.forward(batch_of(0));
  (whole.square().mean() + whole.abs().mean()).backward();
  EXPECT_TRUE(same_gradients(model, reference));
}

TEST(Verification, AFlippedBitIsFoundWithinAHundredSteps) {
  if (world().size() == 1) return;
  for (const std::int64_t element : {0, 199'999, 399'999}) {
    Bag model{{"small", {3}}, {"large", {400'000}}};
    Replica replica(world(), model);
    for (int step = 0; step < 5; ++step) replica.skip();
    if (is_last_rank()) model["large"].variable_data().view(at::kLong)[element].bitwise_xor_(1);
    const auto train = [&] {
      for (int step = 0; step < 100; ++step) replica.skip();
    };
    EXPECT_TRUE(
        throws(train, {"parameter large", "on rank " + std::to_string(world().size() - 1)}));
  }
}

TEST(Verification, WeightsLoadedOnOneRankAreNamedAndNeverSaved) {
  if (world().size() == 1) return;
  for (const auto mode : kModes) {
    const SharedFolder folder;
    Twins twins(mode);
    allstep::Checkpoints checkpoints(twins.replica.group(), {folder.path()});
    checkpoints.track("model", twins.replica);
    twins.train(5);
    if (world().rank() == 0) twins.model["b1"].detach().add_(1e-3);
    EXPECT_TRUE(throws([&] { checkpoints.save(5); }, {"parameter b1"}));
    EXPECT_TRUE(throws([&] { twins.train(4); }, {"parameter b1"}));
    EXPECT_FALSE(checkpoints.resume());
  }
}

TEST(Verification, CanBeTurnedOff) {
  Mlp model;
  Replica replica(world(), model, {.verify_replicas = false});
  model["b1"].detach().add_(world().rank());
  for (int step = 0; step < 8; ++step) backward_on_share(replica, model, step);
  EXPECT_EQ(replica.steps(), 8);
}

TEST(Verification, ALocalFirstPassIsNoAlarmUnderAStockOptimizer) {
  Twins twins(std::nullopt);
  for (int step = 0; step < 12; ++step) {
    const Tensor weight = twins.model["w1"];
    const Tensor before = weight.detach().clone();
    twins.model.loss(batch_of(world().rank())).backward();
    weight.detach().add_(weight.grad(), 0.01);
    twins.model.zero_grad();
    backward_on_share(twins.replica, twins.model, step);
    weight.detach().copy_(before);
    twins.ours->step();
    twins.model.zero_grad();
  }
  EXPECT_TRUE(identical_on_all_ranks(twins.model["w1"]));
}

TEST(Verification, ParametersOutsideTheReplicaAndRatesThatDifferAreNamed) {
  if (world().size() == 1) return;
  Mlp model;
  Replica replica(world(), model);
  const Tensor centres = normal({3, 2}, 1).requires_grad_();
  torch::optim::SGD stock({centres}, 0.1);
  const auto train = [&] {
    for (int step = 0; step < 2; ++step) {
      replica.backward(model.forward(batch_of(world().rank())).matmul(centres).square().mean(), 1);
      stock.step();
    }
  };
  EXPECT_TRUE(throws(train, {"[3, 2]", "no parameter of this Replica"}));

  allstep::SGD ours(replica, {.lr = is_last_rank() ? 0.2 : 0.1}, Sharding::On);
  model.zero_grad();
  backward_on_share(replica, model, 0);
  EXPECT_TRUE(throws([&] { ours.step(); }, {"lr", "0.2", "the optimizer"}));
  EXPECT_TRUE(same_state(model, Mlp(), 0));
}

TEST(Buckets, LeaveBesideSyncBatchNormOnceTheRanksKnowWhen) {
  struct Net : Bag {
    explicit Net(const allstep::Group& group)
        : Bag{{"first", {6, 6}}}, norm(register_module("norm", allstep::SyncBatchNorm(group, 6))) {
      add("last", normal({6, 40}, 1));
      to(at::kDouble);
    }
    allstep::SyncBatchNorm norm;
  };
  const OnCpus cpus;
  Net model(world());
  Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
  Tensor bucket;
  Tensor expected;
  for (int step = 0; step < 4; ++step) {
    model.zero_grad();
    const Tensor hidden = batch_of(world().rank()).matmul(model["first"]);
    bool was_reduced = false;
    if (step == 3) {
      bucket.zero_();
      // The layer's own collective has ended by now, and so has any that came before it.
      hidden.register_hook([&](const Tensor&) { was_reduced = near(bucket, expected); });
    }
    replica.backward(model.norm(hidden).matmul(model["last"]).square().mean(), 23);
    const Tensor gradient = model["last"].grad();
    bucket = at::from_blob(gradient.data_ptr(), gradient.sizes(), gradient.options());
    expected = gradient.clone();
    EXPECT_EQ(was_reduced, step == 3);
  }
}

}  // namespace
}  // namespace testing_allstep
