// Sparse gradients stay sparse, whichever way the dense ones travel.

#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

/// Only `words` says that its gradients are sparse.
struct SparseTables : Bag {
  explicit SparseTables(std::int64_t rows = 50) : Bag{{"free", {50, 3}}, {"head", {3, 2}}} {
    words = register_module(
        "words", torch::nn::Embedding(torch::nn::EmbeddingOptions(rows, 3).sparse(true)._weight(
                     normal({rows, 3}, 7))));
  }

  Tensor loss(const Tensor& x, bool tied = false) {
    const Tensor ids = (x.abs() * 10).to(at::kLong);
    const Tensor features =
        (words(ids) + at::embedding((*this)["free"], ids, -1, false, /*sparse=*/true)).tanh();
    return features.matmul(tied ? words->weight.t() : (*this)["head"]).square().mean();
  }

  void backward(allstep::Replica& replica, int step, bool tied = false) {
    zero_grad();
    const Share share = uneven(23, step);
    share.count == 0 ? replica.skip()
                     : replica.backward(loss(share.of(batch_of(step)), tied), share.weight());
  }

  torch::nn::Embedding words = nullptr;
};

/// In step 2 the table is used densely too.
void expect_sparse_training(allstep::Replica& replica, SparseTables& model, SparseTables& reference,
                            torch::optim::Optimizer& ours, torch::optim::Optimizer& theirs) {
  for (int step = 0; step < 5; ++step) {
    const bool tied = step == 2;
    model.backward(replica, step, tied);
    reference.zero_grad();
    reference.loss(batch_of(step), tied).backward();
    EXPECT_EQ(model.words->weight.grad().is_sparse(), !tied);
    EXPECT_TRUE(model["free"].grad().is_sparse());
    ours.step();
    theirs.step();
  }
  EXPECT_TRUE(same_state(model, reference));
}

TEST(Sparse, LibTorchsAdagrad) {
  for (const Path path : kPaths) {
    SparseTables model;
    SparseTables reference;
    allstep::Replica replica(connect(path), model);
    const auto options = torch::optim::AdagradOptions(0.1).eps(1e-4);
    torch::optim::Adagrad ours(model.parameters(), options);
    torch::optim::Adagrad theirs(reference.parameters(), options);
    expect_sparse_training(replica, model, reference, ours, theirs);
  }
}

TEST(Sparse, PlainSgdShardedOrNot) {
  for (const Path path : kPaths) {
    for (const auto sharding : {allstep::Sharding::Off, allstep::Sharding::On}) {
      SparseTables model;
      SparseTables reference;
      allstep::Replica replica(connect(path), model, {.bucket_mb = kTinyBuckets});
      allstep::SGD ours(replica, {.lr = 0.1}, sharding);
      torch::optim::SGD theirs(reference.parameters(), 0.1);
      expect_sparse_training(replica, model, reference, ours, theirs);
    }
  }
}

}  // namespace
}  // namespace testing_allstep
