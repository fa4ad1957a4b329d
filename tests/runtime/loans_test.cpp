// Large gradients are computed in their buckets, and nobody can tell but by their address.

#include <allstep/optimizers.h>
#include <torch/optim/sgd.h>

#include <fstream>

#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

constexpr std::int64_t kWidth = 128;

bool is_in_shared_memory(const Tensor& tensor) {
  std::ifstream maps("/proc/self/maps");
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
  for (std::string line; std::getline(maps, line);) {
    std::size_t dash = 0;
    if (std::stoull(line, &dash, 16) > address) break;
    if (address < std::stoull(line.substr(dash + 1), nullptr, 16)) {
      return line.find("memfd:allstep") != std::string::npos;
    }
  }
  return false;
}

/// All activations have the size of a weight.
struct Squares : Bag {
  Squares() : Bag{{"a", {kWidth, kWidth}}, {"b", {kWidth, kWidth}}, {"c", {kWidth, kWidth}}} {}

  Tensor loss(const Tensor& x, bool detour) const {
    Tensor y = (x.mm((*this)["a"]) / 16).tanh();
    if (detour) y = y.sin() + y.mm((*this)["c"]) / 16;
    return (y.mm((*this)["b"]) + (*this)["c"] + y).square().mean();
  }
};

class LentGradients : public testing::Test {
 protected:
  void train(int steps, bool detour) {
    for (int step = 0; step < steps; ++step, ++steps_) {
      ours_.zero_grad();
      theirs_.zero_grad();
      replica_.backward(model_.loss(batch(world().rank()), detour), 1);
      for (int rank = 0; rank < world().size(); ++rank) {
        (reference_.loss(batch(rank), detour) / world().size()).backward();
      }
      ours_.step();
      theirs_.step();
    }
    EXPECT_TRUE(same_state(model_, reference_));
  }

  Tensor batch(int rank) const { return normal({kWidth, kWidth}, 8 * steps_ + rank); }
  const Squares& model() const { return model_; }

 private:
  OnCpus on_cpus_;
  Squares model_;
  Squares reference_;
  allstep::Replica replica_{world(), model_};
  allstep::SGD ours_{replica_, {.lr = 0.1}};
  torch::optim::SGD theirs_{reference_.parameters(), 0.1};
  int steps_ = 0;
};

TEST_F(LentGradients, StayExactWhenTheGraphChanges) {
  bool was_lent = false;
  model()["a"].register_hook([&](const Tensor& grad) { was_lent = is_in_shared_memory(grad); });
  train(4, /*detour=*/false);
  EXPECT_EQ(was_lent, world().size() > 1);
  train(4, /*detour=*/true);
  train(4, /*detour=*/false);
}

TEST_F(LentGradients, ThatAHookKeepsKeepTheirValues) {
  train(4, /*detour=*/false);
  std::vector<std::pair<Tensor, Tensor>> kept;
  model()["a"].register_hook([&](const Tensor& grad) { kept.emplace_back(grad, grad * 1); });
  model()["b"].register_hook(
      [&](const Tensor& grad) { kept.emplace_back(grad.t(), grad.t() * 1); });
  train(3, /*detour=*/false);
  for (const auto& [gradient, copy] : kept) EXPECT_TRUE(gradient.equal(copy));
}

TEST_F(LentGradients, AreCheckedForBeingFinite) {
  train(4, /*detour=*/false);
  model()["a"].register_hook([](const Tensor& grad) {
    if (is_last_rank()) grad[kWidth - 1][kWidth - 1].fill_(NAN);
  });
  EXPECT_TRUE(throws([&] { train(1, /*detour=*/false); }, {"not finite"}));
}

}  // namespace
}  // namespace testing_allstep
