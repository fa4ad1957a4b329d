// Models that need flags, or fail, under DistributedDataParallel.

#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

namespace nn = torch::nn;
using allstep::Replica;
using Loss = std::function<Tensor(const Tensor& rows)>;

/// Steps on several splits, with the gradients held to one process's each time.
void expect_exact(Replica& replica, nn::Module& model, nn::Module& reference, const Loss& ours,
                  const Loss& theirs, double tolerance = kExact) {
  for (int turn = 0; turn < 4; ++turn) {
    model.zero_grad();
    reference.zero_grad();
    const Share share = uneven(23, turn);
    share.count == 0 ? replica.skip()
                     : replica.backward(ours(share.of(batch_of(turn))), share.weight());
    theirs(batch_of(turn)).backward();
    EXPECT_TRUE(same_gradients(model, reference, tolerance)) << "turn " << turn;
  }
}

template <typename Model, typename Function>
void expect_exact(const std::function<Model()>& make, const Function& loss,
                  double tolerance = kExact) {
  for (const Path path : kPaths) {
    Model model = make();
    Model reference = make();
    Replica replica(connect(path), model, {.bucket_mb = kTinyBuckets});
    expect_exact(
        replica, model, reference, [&](const Tensor& x) { return loss(model, x); },
        [&](const Tensor& x) { return loss(reference, x); }, tolerance);
  }
}

TEST(Models, ParametersUnusedOnSomeRanksOrOnAll) {
  expect_exact<Bag>([] { return Bag{{"always", {6}}, {"rare", {6}}, {"never", {6}}}; },
                    [](const Bag& model, const Tensor& x) {
                      const Tensor rare = x.index({x.select(1, 0) > 1.2});
                      Tensor sum = x.matmul(model["always"]).square().sum();
                      if (rare.size(0) > 0) sum = sum + rare.matmul(model["rare"]).sum();
                      return sum / x.size(0);
                    });
}

TEST(Models, ALossThatTouchesNoParameterOnOneRank) {
  Mlp model;
  Mlp reference;
  Replica replica(world(), model);
  replica.backward(is_last_rank() ? at::ones({}, on_device()) : model.loss(batch_of(0)), 1);
  if (world().size() > 1) (reference.loss(batch_of(0)) * (1 - 1.0 / world().size())).backward();
  EXPECT_TRUE(same_gradients(model, reference));
}

TEST(Models, TiedParameters) {
  const auto make = [] {
    Bag model{{"embedding", {6, 4}}};
    model.add("head", model["embedding"]);
    return model;
  };
  expect_exact<Bag>(make, [](const Bag& model, const Tensor& x) {
    return (x.matmul(model["embedding"]).tanh().matmul(model["head"].t()) - x).square().mean();
  });
}

TEST(Models, FreezingAndUnfreezing) {
  Mlp model;
  Mlp reference;
  const auto set = [&](const char* name, bool trainable) {
    model[name].requires_grad_(trainable);
    reference[name].requires_grad_(trainable);
  };
  set("w1", false);
  Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
  const auto check = [&] {
    expect_exact(
        replica, model, reference, [&](const Tensor& x) { return model.loss(x); },
        [&](const Tensor& x) { return reference.loss(x); });
  };
  check();
  set("w1", true);
  check();
  set("w2", false);
  check();
  set("w2", true);
  check();
}

/// Activation checkpointing: backward runs the layer again, and a backward of its own.
struct Recomputed : torch::autograd::Function<Recomputed> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Bag* model) {
    context->save_for_backward({x});
    context->saved_data["weight"] = (*model)["shared"];
    return x.matmul((*model)["shared"]).tanh();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    const at::AutoGradMode with_gradients(true);
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    x.matmul(context->saved_data["weight"].toTensor()).tanh().backward(gradients[0]);
    return {x.grad(), Tensor()};
  }
};

Tensor reentrant_loss(const Bag& model, const Tensor& x) {
  Tensor hidden = x.matmul(model["first"]);
  for (int layer = 0; layer < 3; ++layer) hidden = Recomputed::apply(hidden, &model);
  return hidden.square().mean();
}

Bag reentrant_model() { return Bag{{"first", {6, 5}}, {"shared", {5, 5}}}; }

TEST(Models, SharedWeightsUnderReentrantBackward) {
  expect_exact<Bag>(reentrant_model, reentrant_loss);
}

TEST(Models, SharedWeightsUnderReentrantBackwardWhenSharded) {
  for (const Path path : kPaths) {
    Bag model = reentrant_model();
    Bag reference = reentrant_model();
    Replica replica(connect(path), model, {.bucket_mb = kTinyBuckets});
    allstep::SGD ours(replica, {.lr = 0.1}, allstep::Sharding::On);
    torch::optim::SGD theirs(reference.parameters(), 0.1);
    const Share share = uneven(23);
    replica.backward(reentrant_loss(model, share.of(batch_of(0))), share.weight());
    ours.step();
    reentrant_loss(reference, batch_of(0)).backward();
    theirs.step();
    EXPECT_TRUE(same_state(model, reference));
  }
}

TEST(Models, SparseEmbeddingGradients) {
  expect_exact<Bag>(
      [] { return Bag{{"table", {50, 3}}}; },
      [](const Bag& model, const Tensor& x) {
        const Tensor words = (x.abs() * 10).to(at::kLong);
        return at::embedding(model["table"], words, -1, false, /*sparse=*/true).square().mean();
      });
}

TEST(Models, ChannelsLast) {
  const auto make = [] {
    Bag model;
    model.add("filters", normal({4, 2, 3, 1}, 1).contiguous(at::MemoryFormat::ChannelsLast));
    return model;
  };
  expect_exact<Bag>(make, [](const Bag& model, const Tensor& x) {
    return at::conv2d(x.view({-1, 2, 3, 1}), model["filters"]).square().mean();
  });
  Bag model = make();
  Replica replica(world(), model);
  replica.backward((model["filters"] * normal({4, 2, 3, 1}, 2)).sum(), 1);
  EXPECT_EQ(model["filters"].grad().strides(), model["filters"].strides());
  EXPECT_TRUE(near(model["filters"].grad(), normal({4, 2, 3, 1}, 2)));
}

TEST(Models, MixedTypes) {
  const std::map<at::ScalarType, double> epsilons{
      {at::kDouble, 0x1p-52}, {at::kFloat, 0x1p-23}, {at::kHalf, 0x1p-10}, {at::kBFloat16, 0x1p-7}};
  Bag model;
  for (const auto& [type, epsilon] : epsilons)
    model.add(toString(type), at::ones({6}, on_device(type)));
  Replica replica(world(), model);
  const Share share = uneven(23);
  const Tensor x = batch_of(0).abs();
  Tensor loss = at::zeros({}, on_device());
  for (const Tensor& parameter : model.parameters())
    loss = loss + (share.of(x) * parameter).sum(1).mean();
  replica.backward(loss, share.weight());
  for (const auto& [type, epsilon] : epsilons) {
    EXPECT_TRUE(near(model[toString(type)].grad(), x.mean(0).to(type), 4 * epsilon)) << type;
  }
}

TEST(Models, AGanHasTwoReplicasAndTwoOptimizers) {
  struct Gan {
    Bag generator{{"g", {6, 6}}};
    Mlp critic;

    Tensor fake(const Tensor& noise) const { return noise.matmul(generator["g"]); }
    Tensor critic_loss(const Tensor& x) const {
      return (at::softplus(-critic.forward(x.sin())) +
              at::softplus(critic.forward(fake(x).detach())))
          .mean();
    }
    Tensor generator_loss(const Tensor& x) const {
      return at::softplus(-critic.forward(fake(x))).mean();
    }
  };
  Gan ours;
  Gan theirs;
  Replica generator(world(), ours.generator);
  Replica critic(world(), ours.critic);
  allstep::Adam generator_optimizer(generator, {.lr = 0.01});
  allstep::Adam critic_optimizer(critic, {.lr = 0.01});
  torch::optim::Adam their_generator_optimizer(theirs.generator.parameters(), 0.01);
  torch::optim::Adam their_critic_optimizer(theirs.critic.parameters(), 0.01);
  for (int step = 0; step < 6; ++step) {
    const Share share = uneven(23, step);
    const Tensor x = batch_of(step);
    critic_optimizer.zero_grad();
    critic.backward(ours.critic_loss(share.of(x)), share.weight());
    critic_optimizer.step();
    generator_optimizer.zero_grad();
    generator.backward(ours.generator_loss(share.of(x)), share.weight());
    generator_optimizer.step();

    their_critic_optimizer.zero_grad();
    theirs.critic_loss(x).backward();
    their_critic_optimizer.step();
    their_generator_optimizer.zero_grad();
    theirs.generator_loss(x).backward();
    their_generator_optimizer.step();
  }
  EXPECT_TRUE(same_state(ours.generator, theirs.generator));
  EXPECT_TRUE(same_state(ours.critic, theirs.critic));
}

/// Scales its input, normalises, and has a loss with a parameter of its own.
template <typename Norm>
struct Normalised : Bag {
  explicit Normalised(Norm made)
      : Bag{{"scale", {1}}, {"sharpness", {1}}}, norm(register_module("norm", std::move(made))) {
    to(device(), at::kDouble);
  }

  Tensor loss(const Tensor& x) {
    const Tensor output = norm((x * (*this)["scale"]).sin() + 100);
    return (output - x).square().mean() * (*this)["sharpness"].exp().sum();
  }

  Norm norm;
};

template <typename Stock>
void expect_like_stock(const std::vector<std::int64_t>& sample,
                       const nn::BatchNormOptions& options) {
  Normalised model(allstep::SyncBatchNorm(world(), options));
  Normalised reference{Stock(options)};
  Replica replica(world(), model, {.bucket_mb = 1e-6});
  int turn = 0;
  for (const std::int64_t rows : {11, 11, 2, 3, std::max(world().size(), 2)}) {
    std::vector<std::int64_t> shape = sample;
    shape.insert(shape.begin(), rows);
    const Tensor x = normal(shape, turn);
    const Share share = uneven(rows, turn++);
    model.zero_grad();
    reference.zero_grad();
    // Two forwards, then one backward.
    replica.backward(model.loss(share.of(x)) + model.loss(share.of(x.cos())), share.weight());
    (reference.loss(x) + reference.loss(x.cos())).backward();
    EXPECT_TRUE(same_gradients(model, reference)) << rows << " rows";
    EXPECT_TRUE(same_state(model, reference)) << rows << " rows";
    model.eval();
    reference.eval();
    EXPECT_TRUE(near(model.loss(x), reference.loss(x)));
    model.train();
    reference.train();
  }
}

TEST(SyncBatchNorm, EqualsOneProcessOnUnevenOneSampleAndEmptyShares) {
  expect_like_stock<nn::BatchNorm1d>({3}, nn::BatchNormOptions(3));
  expect_like_stock<nn::BatchNorm1d>({3, 5}, nn::BatchNormOptions(3).momentum(std::nullopt));
  expect_like_stock<nn::BatchNorm2d>({3, 2, 4}, nn::BatchNormOptions(3).affine(false));
  expect_like_stock<nn::BatchNorm3d>({3, 2, 1, 2},
                                     nn::BatchNormOptions(3).track_running_stats(false));
}

TEST(SyncBatchNorm, ARankWithSamplesButNoWeightStillPassesGradientsOn) {
  Normalised model(allstep::SyncBatchNorm(world(), 6));
  Normalised reference{nn::BatchNorm1d(6)};
  Replica replica(world(), model);
  const Tensor x = batch_of(0);
  const Tensor labelled = at::arange(23, on_device(at::kLong)) == 22;
  const Share share = uneven(23);
  const auto loss = [](auto& net, const Tensor& rows, const Tensor& mask) {
    return net.norm((rows * net["scale"]).sin()).index({mask}).pow(3).mean();
  };
  replica.backward(loss(model, share.of(x), share.of(labelled)), is_last_rank() ? 1 : 0);
  loss(reference, x, labelled).backward();
  EXPECT_TRUE(same_gradients(model, reference));
}

TEST(SyncBatchNorm, AccumulationDrawsAWarning) {
  const OnCpus cpus;
  const allstep::Group group = connect(Path::Shared);
  nn::Sequential model(allstep::SyncBatchNorm(group, 6));
  model->to(device(), at::kDouble);
  Replica replica(group, model);
  testing::internal::CaptureStderr();
  replica.begin_step({2}, 2);
  for (int part = 0; part < 2; ++part) replica.backward(model->forward(batch_of(part)).sum(), 1);
  EXPECT_EQ(
      testing::internal::GetCapturedStderr().find("one micro-batch at a time") != std::string::npos,
      group.rank() == 0);
}

TEST(Buffers, LocalBatchNormSurvivesTwoForwardsAndEndsEqualOnAllRanks) {
  Normalised model{nn::BatchNorm1d(6)};
  Normalised reference{nn::BatchNorm1d(6)};
  Replica replica(world(), model, {.batch_norm = allstep::BatchNormMode::Local});
  // Rank 0 has no samples, so its buffers must not be the ones that count.
  const int first = world().size() > 1 ? 1 : 0;
  const int ranks = world().size() - first;
  if (world().rank() < first) {
    replica.skip();
  } else {
    replica.backward(model.loss(batch_of(world().rank())) + model.loss(batch_of(99)), 1);
  }
  ((reference.loss(batch_of(first)) + reference.loss(batch_of(99))) / ranks).backward();
  EXPECT_TRUE(same_state(model, reference));
  for (int rank = first + 1; rank < world().size(); ++rank) {
    ((reference.loss(batch_of(rank)) + reference.loss(batch_of(99))) / ranks).backward();
  }
  EXPECT_TRUE(same_gradients(model, reference));
}

TEST(GatherWithGrad, AContrastiveLossIsExactOnUnevenAndEmptyShares) {
  Bag model{{"left", {6, 4}}, {"right", {6, 4}}, {"temperature", {1}}};
  Bag reference{{"left", {6, 4}}, {"right", {6, 4}}, {"temperature", {1}}};
  Replica replica(world(), model, {.bucket_mb = 1e-6});
  const auto loss = [](const Bag& net, const Tensor& x, const Tensor& keys, const Tensor& labels) {
    return at::cross_entropy_loss(x.matmul(net["left"]).matmul(keys.t()) * net["temperature"],
                                  labels);
  };
  for (int turn = 0; turn < 4; ++turn) {
    const Share share = uneven(23, turn);
    const Tensor x = batch_of(turn);
    const auto [keys, offset] =
        allstep::gather_with_grad(world(), share.of(x).matmul(model["right"]));
    replica.backward(
        loss(model, share.of(x), keys, at::arange(share.count, on_device(at::kLong)) + offset),
        share.weight());
    loss(reference, x, x.matmul(reference["right"]), at::arange(23, on_device(at::kLong)))
        .backward();
    EXPECT_TRUE(same_gradients(model, reference));
  }
}

}  // namespace
}  // namespace testing_allstep
