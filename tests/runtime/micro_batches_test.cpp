// forward_backward() and evaluate(). Python's suite has the rules that both languages share.

#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

using allstep::DistributedSampler;
using Indices = allstep::Replica::Indices;

constexpr std::int64_t kRowsToCut = 25;

Tensor rows_at(const Indices& indices) {
  return normal({kRowsToCut, 6}, 5).index_select(0, at::tensor(indices).to(device()));
}

/// The last batch has one row.
DistributedSampler sampler_with(const allstep::Group& group, std::int64_t micro_batch_size) {
  return {group,
          kRowsToCut,
          {.batch_size = 12, .shuffle = false, .micro_batch_size = micro_batch_size}};
}

TEST(ForwardBackward, EqualsOneProcessWhateverRunsOutOfMemory) {
  for (const std::int64_t size : {std::int64_t{0}, std::int64_t{5}, allstep::kAutoMicroBatchSize}) {
    Mlp model;
    Mlp reference;
    allstep::Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
    const DistributedSampler sampler = sampler_with(world(), size);
    const auto compute_loss = [&](const Indices& indices) {
      const auto allocate_too_much = [](const Tensor& like) {
        return at::empty({std::int64_t{1} << 58}, like.options().device(at::kCPU));
      };
      Tensor loss = model.loss(rows_at(indices));
      if (size >= 0 || !is_last_rank()) return loss;
      if (indices.size() > 2) allocate_too_much(loss);
      if (indices.size() > 1) loss.register_hook(allocate_too_much);
      return loss;
    };
    std::int64_t first = 0;
    for (const Indices& share : sampler) {
      model.zero_grad();
      reference.zero_grad();
      const Tensor loss = replica.forward_backward(compute_loss, share, sampler);
      const Tensor expected =
          reference.loss(normal({kRowsToCut, 6}, 5).slice(0, first, first + 12));
      expected.backward();
      first += 12;
      EXPECT_TRUE(near(loss, expected.detach())) << size;
      EXPECT_TRUE(same_gradients(model, reference)) << size;
    }
    EXPECT_EQ(replica.steps(), 3);
  }
}

struct NoisyMlp : Mlp {
  NoisyMlp() : norm(register_module("norm", torch::nn::BatchNorm1d(19))) {
    to(device(), at::kDouble);
  }

  void train_on(const allstep::Group& group) {
    allstep::Replica replica(group, *this, {.seed = 1});
    allstep::SGD optimizer(replica, {.lr = 0.1});
    const DistributedSampler sampler(
        group, kRowsToCut, {.batch_size = 11, .seed = 0, .min_batch = 2, .micro_batch_size = 3});
    const auto compute_loss = [&](const Indices& indices) {
      return torch::dropout(norm(hidden(rows_at(indices))), 0.5, true).sin().mean();
    };
    for (const Indices& share : sampler.epoch(0)) {
      optimizer.zero_grad();
      replica.forward_backward(compute_loss, share, sampler);
      optimizer.step();
    }
  }

  torch::nn::BatchNorm1d norm;
};

TEST(ForwardBackward, FixedMicroBatchesGiveOneModelOnAnyRanks) {
  NoisyMlp together;
  NoisyMlp alone;
  together.train_on(world());
  alone.train_on(*world().split(world().rank()));
  EXPECT_TRUE(same_state(together, alone));
  EXPECT_EQ(together.norm->num_batches_tracked.item<std::int64_t>(), 3);
}

TEST(ForwardBackward, TakesABatchOfLibTorchsLoader) {
  Mlp model;
  Mlp reference;
  allstep::Replica replica(world(), model);
  const Tensor x = batch_of(0);
  const auto batch =
      is_last_rank() ? torch::data::Example<>(x.cpu(), x.cpu()) : torch::data::Example<>();
  replica.forward_backward([&](const auto& rows) { return model.loss(rows.data); }, batch);
  reference.loss(x).backward();
  EXPECT_TRUE(same_gradients(model, reference));
  EXPECT_TRUE(throws([] { allstep::detail::LoaderRequests(sampler_with(world(), 2)); },
                     {"collates a share whole"}));
}

TEST(Evaluate, CoversEachSampleOnce) {
  Mlp model;
  allstep::Replica replica(world(), model);
  const auto measure = [&](const Indices& indices) {
    EXPECT_FALSE(model.is_training() || at::GradMode::is_enabled());
    const auto samples = static_cast<double>(indices.size());
    return allstep::Figures{{"index", at::tensor(indices)},
                            {"loss", {model.loss(rows_at(indices)), samples}}};
  };
  const auto figures = replica.evaluate(measure, sampler_with(world(), 4));
  EXPECT_NEAR(figures.at("index"), 12, kExact);
  EXPECT_NEAR(figures.at("loss"), model.loss(normal({kRowsToCut, 6}, 5)).item<double>(), kExact);
  EXPECT_TRUE(model.is_training());
}

}  // namespace
}  // namespace testing_allstep
