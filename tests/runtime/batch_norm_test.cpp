// LibTorch's own batch norm layers in a Replica.

#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

struct StockNorms : Bag {
  explicit StockNorms(const torch::nn::BatchNormOptions& options = 3)
      : Bag{{"scale", {3, 1, 1}}},
        first(register_module("first", torch::nn::BatchNorm2d(options))),
        second(register_module("second", torch::nn::BatchNorm1d(3))) {
    to(device(), at::kDouble);
  }

  Tensor loss(const Tensor& x) {
    return (second(first((x * (*this)["scale"]).sin()).tanh().flatten(2)) + 1).sin().mean();
  }

  torch::nn::BatchNorm2d first;
  torch::nn::BatchNorm1d second;
};

Tensor images_of(int seed, std::int64_t rows = 11) { return normal({rows, 3, 2, 2}, seed); }

void backward_or_skip(allstep::Replica& replica, StockNorms& model, const Tensor& x) {
  if (x.size(0) == 0) return replica.skip();
  replica.backward(model.loss(x), static_cast<double>(x.size(0)));
}

TEST(StockBatchNorm, EqualsOneProcessOnUnevenSharesAndWithRanksThatSkip) {
  using Options = torch::nn::BatchNormOptions;
  for (const Options& options : {Options(3), Options(3).momentum(std::nullopt),
                                 Options(3).affine(false), Options(3).track_running_stats(false)}) {
    StockNorms model(options);
    StockNorms reference(options);
    allstep::Replica replica(world(), model, {.bucket_mb = 1e-6, .sync_buffers = false});
    int turn = 0;
    for (const std::int64_t rows : {11, 11, 2, 1, 11}) {
      model.zero_grad();
      reference.zero_grad();
      const Tensor x = images_of(turn, rows);
      backward_or_skip(replica, model, uneven(rows, turn++).of(x));
      reference.loss(x).backward();
      EXPECT_TRUE(same_gradients(model, reference)) << "turn " << turn;
      EXPECT_TRUE(near(model.second->running_var, reference.second->running_var));
      EXPECT_TRUE(near(model.second->num_batches_tracked, reference.second->num_batches_tracked));
    }
    model.eval();
    reference.eval();
    if (is_last_rank()) {
      EXPECT_TRUE(near(model.loss(images_of(9)), reference.loss(images_of(9))));
    }
  }
}

TEST(StockBatchNorm, SeesAllRanksInInferenceModeAndOnlyItsOwnOnceTheReplicaIsGone) {
  StockNorms model;
  StockNorms reference;
  {
    const allstep::Replica replica(world(), model);
    const c10::InferenceMode inference;
    model.loss(uneven(23).of(images_of(0, 23)));
    reference.loss(images_of(0, 23));
  }
  EXPECT_TRUE(same_state(model, reference));
  if (!is_last_rank()) return;
  EXPECT_TRUE(near(model.loss(images_of(1)), reference.loss(images_of(1))));
}

TEST(StockBatchNorm, ALayerThatCannotBeToldByItsTensorsIsRefused) {
  if (world().size() == 1) return;
  StockNorms model(torch::nn::BatchNormOptions(3).affine(false).track_running_stats(false));
  EXPECT_TRUE(throws([&] { const allstep::Replica made(world(), model); },
                     {"layer first of replica", "allstep::SyncBatchNorm"}));
}

TEST(StockBatchNorm, ALayerThatIsAddedLaterIsNamedAndThenFollowed) {
  if (world().size() == 1) return;
  StockNorms model;
  allstep::Replica replica(world(), model);
  torch::nn::BatchNorm2d late = model.register_module("late", torch::nn::BatchNorm2d(3));
  late->to(device(), at::kDouble);
  const Tensor x = images_of(0, 23);
  EXPECT_TRUE(throws([&] { backward_or_skip(replica, model, late(uneven(23).of(x))); },
                     {"layer late of replica", "added after the Replica was made"}));
  late->reset_running_stats();
  backward_or_skip(replica, model, late(uneven(23).of(x)));
  EXPECT_TRUE(near(late->running_mean, 0.1 * x.mean({0, 2, 3})));
}

}  // namespace
}  // namespace testing_allstep
