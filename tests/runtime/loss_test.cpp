// Losses whose counts are read from their graphs. The Python suite has the catalogue of forms.

#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

constexpr std::int64_t kLossRows = 23;

/// The first rows have no label and no box, so the first rank lacks both in some turns.
struct Detections {
  Tensor x = normal({kLossRows, 6}, 1);
  Tensor y = normal({kLossRows, 3}, 2);
  Tensor has_box = at::arange(kLossRows, on_device()).gt(12);
  Tensor labels = y.argmax(1).masked_fill(at::arange(kLossRows, on_device()).lt(9), -100);

  Tensor classes(const Mlp& model, Share rows) const {
    return torch::cross_entropy_loss(model.forward(rows.of(x)), rows.of(labels), {},
                                     at::Reduction::Mean, -100, /*label_smoothing=*/0.1);
  }
  Tensor boxes(const Mlp& model, Share rows) const {
    const Tensor errors = (model.forward(rows.of(x)) - rows.of(y)).square().sum(1);
    return 5 * (errors * rows.of(has_box)).sum() / rows.of(has_box).sum();
  }
  Tensor penalty(const Mlp& model) const { return model["w1"].square().sum() / 100; }
};

constexpr Share kWholeBatch{0, kLossRows};

TEST(Loss, EachTermGetsItsOwnCountOnUnevenAndEmptyShares) {
  const Detections data;
  Mlp reference;
  const Tensor expected = data.classes(reference, kWholeBatch) +
                          data.boxes(reference, kWholeBatch) + data.penalty(reference);
  expected.backward();
  for (const Path path : kPaths) {
    Mlp model;
    allstep::Replica replica(connect(path), model, {.bucket_mb = kTinyBuckets});
    for (int turn = 0; turn < 4; ++turn) {
      const Share rows = uneven(kLossRows, turn);
      model.zero_grad();
      if (rows.count == 0) {
        replica.skip();
      } else if (turn < 2) {
        replica.backward(data.classes(model, rows) + data.boxes(model, rows) + data.penalty(model));
      } else {
        replica.backward({{"classes", data.classes(model, rows)},
                          {"boxes", data.boxes(model, rows)},
                          {"penalty", data.penalty(model)}});
      }
      EXPECT_TRUE(same_gradients(model, reference));
      EXPECT_EQ(replica.last_step().weights, (std::vector{14.0, 10.0}));
      EXPECT_TRUE(near(replica.last_step().loss, expected.detach()));
      EXPECT_TRUE(identical_on_all_ranks(replica.last_step().loss));
    }
  }
}

TEST(Loss, AccumulationNeedsOnlyTheNumberOfMicroBatches) {
  const Detections data;
  Mlp reference;
  (data.classes(reference, kWholeBatch) + data.penalty(reference)).backward();
  for (const Path path : kPaths) {
    Mlp model;
    allstep::Replica replica(connect(path), model);
    const Share rows = uneven(kLossRows, 1);
    replica.begin_step(rows.count);
    for (std::int64_t row = rows.begin; row < rows.begin + rows.count; ++row) {
      replica.backward(data.classes(model, {row, 1}) + data.penalty(model));
    }
    EXPECT_TRUE(same_gradients(model, reference));
    EXPECT_EQ(replica.last_step().weights, std::vector{14.0});
  }
}

TEST(Loss, TheRootOfAMeanIsRefusedWhereItIsSplit) {
  const Detections data;
  Mlp model;
  allstep::Replica replica(world(), model);
  const Share rows = uneven(kLossRows);
  const auto step = [&] {
    replica.begin_step(2);
    replica.backward(torch::mse_loss(model.forward(rows.of(data.x)), rows.of(data.y)).sqrt() * 2);
  };
  EXPECT_TRUE(throws(step, {"loss_test.cpp", "depends on the split", "Sqrt(MseLoss(mean of "}));
  EXPECT_EQ(replica.steps(), 0);
}

}  // namespace
}  // namespace testing_allstep
