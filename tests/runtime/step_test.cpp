// Weights, accumulation, buckets and failures of a step.

#include <chrono>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

using allstep::Replica;

bool has_no_gradients(const torch::nn::Module& model) {
  return std::ranges::none_of(model.parameters(),
                              [](const Tensor& p) { return p.grad().defined(); });
}

void expect_exact_step(Replica& replica, Mlp& model, int step) {
  Mlp reference;
  reference.loss(batch_of(step)).backward();
  model.zero_grad();
  backward_on_share(replica, model, step);
  EXPECT_TRUE(same_gradients(model, reference));
}

TEST(Step, StockOptimizerFollowsOneProcessOnUnevenAndEmptyShares) {
  for (const Path path : kPaths) {
    for (const double bucket_mb : {kTinyBuckets, 25.0}) {
      Mlp model;
      Mlp reference;
      Replica replica(connect(path), model, {.bucket_mb = bucket_mb});
      torch::optim::AdamW ours(model.parameters(), 0.01);
      torch::optim::AdamW theirs(reference.parameters(), 0.01);
      for (int step = 0; step < 12; ++step) {
        ours.zero_grad(/*set_to_none=*/step % 3 != 0);
        backward_on_share(replica, model, step);
        ours.step();
        theirs.zero_grad();
        reference.loss(batch_of(step)).backward();
        theirs.step();
      }
      EXPECT_TRUE(same_state(model, reference));
      EXPECT_EQ(replica.steps(), 12);
      EXPECT_EQ(replica.last_step().weights, std::vector{23.0});
    }
  }
}

TEST(Step, TermsKeepTheirOwnWeightsAcrossMicroBatches) {
  const auto terms_of = [](const Mlp& model, const Tensor& x) -> std::vector<allstep::Term> {
    const Tensor chosen = x.index({x.select(1, 0) > 0.8});
    return {{model.loss(x), static_cast<double>(x.size(0))},
            {model.forward(chosen).abs().mean(), static_cast<double>(chosen.size(0))}};
  };
  for (int turn = 0; turn < 4; ++turn) {
    Mlp model;
    Mlp reference;
    const auto whole = terms_of(reference, batch_of(0));
    (whole[0].loss + whole[1].loss).backward();

    Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
    const Tensor x = uneven(23, turn).of(batch_of(0));
    const std::vector<Tensor> parts = x.tensor_split(2 + world().rank());
    const auto mine = terms_of(model, x);
    replica.begin_step({mine[0].weight, mine[1].weight}, static_cast<int>(parts.size()));
    for (const Tensor& part : parts) {
      part.size(0) == 0 ? replica.skip() : replica.backward(terms_of(model, part));
    }
    EXPECT_TRUE(same_gradients(model, reference));
    EXPECT_EQ(replica.last_step().weights, (std::vector{whole[0].weight, whole[1].weight}));
  }
}

TEST(Step, GradientsAddUpOverStepsUntilTheyAreZeroed) {
  Mlp model;
  Mlp reference;
  Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
  for (int step = 0; step < 3; ++step) {
    backward_on_share(replica, model, step);
    reference.loss(batch_of(step)).backward();
    EXPECT_TRUE(same_gradients(model, reference));
  }
}

TEST(Step, WithoutAnyWeightGradientsStayUndefined) {
  Mlp model;
  Replica replica(world(), model);
  replica.backward(model.loss(batch_of(0).narrow(0, 0, 0)), 0);
  EXPECT_TRUE(has_no_gradients(model));
  EXPECT_EQ(replica.last_step().weights, std::vector{0.0});
}

TEST(Step, StreamsMayEndAtDifferentSteps) {
  Mlp model;
  Mlp reference;
  Replica replica(world(), model);
  allstep::SGD ours(replica, {.lr = 0.1, .momentum = 0.9});
  const auto length = [](int rank) { return 2 + rank * 3 % 4; };
  for (int step = 0;; ++step) {
    step < length(world().rank())
        ? replica.backward(model.loss(batch_of(step * 10 + world().rank())), 23)
        : replica.skip();
    if (replica.last_step().weights.empty()) break;
    ours.step();
    ours.zero_grad();
  }
  torch::optim::SGD theirs(reference.parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  for (int step = 0;; ++step) {
    std::vector<Tensor> batches;
    for (int rank = 0; rank < world().size(); ++rank) {
      if (step < length(rank)) batches.push_back(batch_of(step * 10 + rank));
    }
    if (batches.empty()) break;
    theirs.zero_grad();
    reference.loss(at::cat(batches)).backward();
    theirs.step();
  }
  EXPECT_TRUE(same_state(model, reference));
}

/// Whether the gradient of `last` is summed over all ranks while backward is still at `first`.
bool reduced_during_backward(Replica& replica, const Tensor& first, const Tensor& last) {
  // The bucket's memory, which the next step reuses.
  const Tensor view =
      at::from_blob(last.grad().data_ptr(), last.sizes(), last.options().requires_grad(false));
  last.mutable_grad().reset();
  first.mutable_grad().reset();
  view.zero_();
  bool reduced = false;
  const Tensor inner = first * 1;
  inner.register_hook([&](const Tensor& /*gradient*/) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    while (!reduced && std::chrono::steady_clock::now() < deadline) {
      reduced = near(view, at::ones_like(view));
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  replica.backward(inner.sum() + last.sum(), 1);
  return reduced;
}

TEST(Buckets, TheFirstIsReducedBeforeBackwardEnds) {
  const OnCpus cpus;
  Bag model{{"first", {40}}, {"last", {40}}};
  Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
  const Tensor inner = model["first"] * 1;
  replica.backward(inner.sum() + model["last"].sum(), 1);
  EXPECT_TRUE(reduced_during_backward(replica, model["first"], model["last"]));
}

TEST(Buckets, AdaptToTheOrderInWhichGradientsArrive) {
  const OnCpus cpus;
  Bag model{{"last", {40}}, {"first", {40}}};
  Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
  for (int step = 0; step < 2; ++step) {
    const Tensor inner = model["first"] * 1;
    replica.backward(inner.sum() + model["last"].sum(), 1);
  }
  EXPECT_TRUE(near(model["first"].grad(), at::full({40}, 2, at::kDouble)));
  EXPECT_TRUE(reduced_during_backward(replica, model["first"], model["last"]));
}

TEST(Buckets, GradientsAreViewsOfThem) {
  Bag model{{"a", {8}}, {"b", {8}}};
  Replica replica(world(), model);
  replica.backward(model["a"].sum() + model["b"].sum(), 1);
  EXPECT_EQ(model["a"].grad().const_data_ptr<double>(),
            model["b"].grad().const_data_ptr<double>() + 8);
}

TEST(Failure, AnExceptionInBackwardReachesAllRanksAndTheNextStepIsExact) {
  Mlp model;
  Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
  const Tensor hidden = model.hidden(batch_of(0));
  if (is_last_rank())
    hidden.register_hook([](const Tensor&) { throw std::runtime_error("no luck"); });
  EXPECT_TRUE(throws(
      [&] { replica.backward(hidden.matmul(model["w2"]).sum(), 1); },
      {is_last_rank() ? "no luck" : "failed on rank " + std::to_string(world().size() - 1)}));
  EXPECT_TRUE(has_no_gradients(model));
  EXPECT_EQ(replica.steps(), 0);
  expect_exact_step(replica, model, 1);
}

TEST(Failure, MisuseOnOneRankIsRefusedOnAll) {
  Mlp model;
  Replica replica(world(), model);
  const auto good = [&] { replica.backward(model.loss(batch_of(0)), 1); };
  const auto expect_refused = [&](const std::function<void()>& bad, const std::string& cause) {
    EXPECT_TRUE(throws(is_last_rank() ? bad : good,
                       {is_last_rank() ? cause : "failed on rank", "step_test.cpp:"}));
  };
  expect_refused([&] { replica.backward(model.loss(batch_of(0)), -1); }, "not negative");
  expect_refused([&] { replica.backward(model.loss(batch_of(0)), NAN); }, "finite");
  expect_refused([&] { replica.backward(model.forward(batch_of(0)), 1); }, "shape [23, 3]");
  expect_refused([&] { replica.backward(std::vector<allstep::Term>(33)); }, "the limit is 32");
  expect_refused([&] { replica.begin_step({1}, -1); }, "-1 micro-batches");
  expect_refused([&] { replica.begin_step({1}, 0); }, "add up to 0");
  expect_refused(
      [&] {
        replica.begin_step({5}, 1);
        replica.backward(model.loss(batch_of(0)), 4);
      },
      "add up to 4");
  if (world().size() > 1) {
    EXPECT_TRUE(
        throws([&] { replica.backward(std::vector<allstep::Term>(is_last_rank() ? 2 : 1)); },
               {"different numbers of loss terms", "1, 2)"}));
  }
  expect_exact_step(replica, model, 0);
}

TEST(Failure, ModelsThatDifferAreRefusedByName) {
  const auto expect_refused = [](Bag& model, const std::vector<std::string>& parts) {
    const auto construct = [&] { const Replica replica(world(), model); };
    if (world().size() > 1) {
      EXPECT_TRUE(throws(construct, parts));
    } else {
      EXPECT_NO_THROW(construct());
    }
  };
  Bag wider{{"w", {2}}, {"head", {3, is_last_rank() ? 5 : 4}}};
  expect_refused(wider, {"rank 0 has parameter head: Double[3, 4]", "Double[3, 5]"});
  Bag longer{{"w", {2}}};
  if (is_last_rank()) longer.register_buffer("extra", at::zeros({1}, on_device()));
  expect_refused(longer, {"nothing more", "buffer extra"});
}

Tensor loss_with_infinity_on_last_rank(const Mlp& model) {
  return model.loss(batch_of(0)) + (model["b2"] * (is_last_rank() ? INFINITY : 0.0)).sum();
}

TEST(NonFinite, StopsAllRanksAndNamesTheOneItCameFrom) {
  for (const Path path : kPaths) {
    Mlp model;
    Replica replica(connect(path), model);
    const auto train = [&] {
      replica.backward(loss_with_infinity_on_last_rank(model), 1);
      for (int late = 0; late < 2 && !device().is_cpu(); ++late) {
        model.zero_grad();
        replica.skip();
      }
    };
    EXPECT_TRUE(
        throws(train, {"step 1 ", "not finite on rank " + std::to_string(world().size() - 1)}));
  }
}

TEST(NonFinite, OrAllRanksSkipTheStep) {
  for (const Path path : kPaths) {
    Mlp model;
    Replica replica(connect(path), model, {.non_finite = allstep::NonFinite::Skip});
    allstep::AdamW optimizer(replica, {}, allstep::Sharding::On);
    replica.backward(loss_with_infinity_on_last_rank(model), 1);
    replica.clip_grad_norm(1);
    optimizer.step();
    EXPECT_EQ(replica.last_step().non_finite_ranks, std::vector{world().size() - 1});
    EXPECT_TRUE(same_state(model, Mlp(), 0));
  }
}

double relative_error(const Mlp& model, const Mlp& reference) {
  const auto flat = [](const Mlp& of) {
    std::vector<Tensor> gradients;
    for (const Tensor& parameter : of.parameters()) gradients.push_back(parameter.grad().flatten());
    return at::cat(gradients);
  };
  return ((flat(model) - flat(reference)).norm() / flat(reference).norm()).item<double>();
}

TEST(Precision, AutocastMatchesOneProcessToTheRoundingOfBfloat16) {
  Mlp model;
  Mlp reference;
  model.to(at::kFloat);
  reference.to(at::kFloat);
  Replica replica(world(), model);
  const Tensor x = batch_of(0).to(at::kFloat);
  const Share share = uneven(23);
  Tensor ours;
  Tensor theirs;
  {
    const allstep::Autocast autocast(device(), at::kBFloat16);
    EXPECT_EQ(x.matmul(model["w1"]).scalar_type(), at::kBFloat16);
    ours = model.loss(share.of(x));
    theirs = reference.loss(x);
  }
  EXPECT_EQ(x.matmul(model["w1"]).scalar_type(), at::kFloat);
  replica.backward(ours, share.weight());
  theirs.backward();
  EXPECT_LT(relative_error(model, reference), 0x1p-7);
}

TEST(Precision, LossScalingBacksOffGrowsAndRescuesSmallGradients) {
  Mlp model;
  Mlp reference;
  model.to(at::kFloat);
  reference.to(at::kFloat);
  const Tensor x = batch_of(0).to(at::kFloat);
  constexpr double kSmall = 1e-9;  // Unscaled, every float16 gradient would be 0.
  (reference.loss(x) * kSmall).backward();

  Replica replica(world(), model, {.loss_scaling = {{.initial = 0x1p52, .growth_interval = 2}}});
  const Share share = uneven(23);
  const auto step = [&] {
    model.zero_grad();
    std::optional<allstep::Autocast> autocast(std::in_place, device(), at::kHalf);
    const Tensor loss = model.loss(share.of(x)) * kSmall;
    autocast.reset();
    replica.backward(loss, share.weight());
  };
  for (step(); !replica.last_step().non_finite_ranks.empty(); step()) {
    ASSERT_TRUE(has_no_gradients(model));
    ASSERT_EQ(replica.loss_scale(), std::ldexp(1, 52 - static_cast<int>(replica.steps())));
  }
  EXPECT_GT(replica.steps(), 2);
  EXPECT_LT(relative_error(model, reference), 0x1p-9);
  const double scale = replica.loss_scale();
  step();
  EXPECT_EQ(replica.loss_scale(), 2 * scale);
}

TEST(Random, WeightsStartEqualThenStreamsAreDistinctRepeatableAndOneIsShared) {
  std::vector<Tensor> runs;
  for (int run = 0; run < 2; ++run) {
    torch::manual_seed(7 + world().rank());
    torch::nn::Linear model(3, 3);
    model->to(device());
    Replica replica(world(), model);
    EXPECT_TRUE(identical_on_all_ranks(model->weight));
    std::vector<Tensor> own;
    std::vector<Tensor> shared;
    for (int step = 0; step < 3; ++step) {
      replica.begin_step({}, 2);
      for (int part = 0; part < 2; ++part) {
        own.push_back(at::rand({}, on_device()));
        shared.push_back(at::rand({}, replica.shared_generator(), at::kDouble));
        replica.skip();
      }
    }
    EXPECT_TRUE(identical_on_all_ranks(at::stack(shared).to(device())));
    EXPECT_TRUE(shared[0].equal(shared[1]));
    EXPECT_FALSE(shared[0].equal(shared[2]));
    runs.push_back(world().all_gather(at::stack(own)));
  }
  EXPECT_TRUE(runs[0].equal(runs[1]));
  EXPECT_EQ(std::get<0>(at::_unique(runs[0])).numel(), 6 * world().size());
}

TEST(Trace, HasTheSpansOfAllRanks) {
  const SharedFolder folder;
  Mlp model;
  Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
  allstep::SGD optimizer(replica, {}, allstep::Sharding::Off);
  allstep::start_trace(world());
  {
    const allstep::Span span(world(), "a \"quoted\" step");
    replica.backward(model.loss(batch_of(0)), 1);
    optimizer.step();
  }
  allstep::write_trace(world(), folder.path() / "trace.json");
  world().barrier();
  std::set<std::string> names;
  const auto trace = nlohmann::json::parse(std::ifstream(folder.path() / "trace.json"));
  for (const auto& event : trace["traceEvents"]) {
    if (event["ph"] == "X" && event["pid"] == world().rank()) names.insert(event["name"]);
  }
  for (const char* name :
       {"a \"quoted\" step", "backward", "bucket 0", "bucket 1", "optimizer", "wait"}) {
    EXPECT_TRUE(names.contains(name)) << name;
  }
}

/// Layers that read earlier ones, share weights, are frozen, or take only some of the samples.
class RandomGraph : public Bag {
 public:
  explicit RandomGraph(unsigned seed) {
    std::mt19937 random(seed);
    const std::size_t count = 1 + random() % 6;
    for (std::size_t index = 0; index < count; ++index) {
      add("w" + std::to_string(index), normal({4, 4}, random()) / 2)
          .requires_grad_(random() % 5 > 0);
    }
    for (std::size_t layer = 0, layers = 1 + random() % 8; layer < layers; ++layer) {
      layers_.push_back({random() % (layer + 1), random() % (layer + 1), random() % count,
                         random() % 2 == 0 ? -10.0 : static_cast<double>(random() % 4)});
    }
  }

  Tensor loss(const Tensor& x) const {
    std::vector<Tensor> values{x};
    for (const auto& [input, bypass, weight, threshold] : layers_) {
      const Tensor takes = x.narrow(1, 0, 1) > threshold;
      values.push_back(takes.any().item<bool>()
                           ? values[bypass] +
                                 takes * values[input].matmul(parameters()[weight]).tanh()
                           : values[bypass]);
    }
    return values.back().square().mean();
  }

 private:
  struct Layer {
    std::size_t input;
    std::size_t bypass;
    std::size_t weight;
    double threshold;
  };
  std::vector<Layer> layers_;
};

TEST(Property, RandomGraphsSplitsAndBucketsEqualOneProcess) {
  const std::array groups{world(), connect(Path::Private), connect(Path::Queued)};
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed + 1000);
    RandomGraph model(seed);
    RandomGraph reference(seed);
    Replica replica(groups.at(seed % 3), model,
                    {.bucket_mb = 1e-4 * static_cast<double>(1 + random() % 6)});
    allstep::AdamW ours(replica, {.lr = 0.01, .eps = 1e-4},
                        random() % 2 == 0 ? allstep::Sharding::On : allstep::Sharding::Off);
    torch::optim::AdamW theirs(reference.parameters(), torch::optim::AdamWOptions(0.01).eps(1e-4));
    for (int step = 0; step < 4; ++step) {
      const Tensor x = normal({static_cast<std::int64_t>(1 + random() % 12), 4}, random());
      const Tensor owners =
          at::randint(world().size(), {x.size(0)}, at::detail::createCPUGenerator(random()));
      const Tensor mine = x.index({owners.to(device()) == world().rank()});
      const auto parts = mine.tensor_split(static_cast<int>(1 + (random() + world().rank()) % 3));
      ours.zero_grad();
      replica.begin_step({static_cast<double>(mine.size(0))}, static_cast<int>(parts.size()));
      for (const Tensor& part : parts) {
        part.size(0) == 0 ? replica.skip() : replica.backward(model.loss(part), part.size(0));
      }
      ours.step();
      theirs.zero_grad();
      if (const Tensor loss = reference.loss(x); loss.requires_grad()) loss.backward();
      theirs.step();
    }
    EXPECT_TRUE(same_state(model, reference));
  }
}

}  // namespace
}  // namespace testing_allstep
