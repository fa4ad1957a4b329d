// allstep's worker in step.py: step CASE.safetensors STEPS
//
// Each byte that a rank reads starts a block of STEPS training steps, which is timed.

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <allstep/allocator.h>
#include <allstep/optimizers.h>
#include <allstep/safetensors.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <iostream>

namespace {

using at::Tensor;
using Clock = std::chrono::steady_clock;

constexpr int kWarmUpSteps = 4;
constexpr std::int64_t kHeads = 6;

/// The MLP or the transformer of models.py, on the weights and the batch that step_ddp.py wrote.
class Case {
 public:
  Case(const std::string& file, const allstep::Group& group) {
    for (const auto& [name, stored] : allstep::load_safetensors(file)) {
      const Tensor tensor = stored.to(group.device(), stored.scalar_type(), false, /*copy=*/true);
      if (name == "inputs" || name == "labels") {
        (name == "inputs" ? inputs_ : labels_) = tensor.chunk(group.size())[group.rank()];
      } else {
        parameters_.emplace_back(name, tensor.requires_grad_());
      }
    }
    std::ranges::sort(parameters_, {}, &allstep::NamedTensors::value_type::first);
  }

  const allstep::NamedTensors& parameters() const { return parameters_; }

  Tensor loss() const {
    return at::cross_entropy_loss(inputs_.is_floating_point() ? mlp() : transformer(), labels_);
  }

 private:
  // A layer is known by the place of its weight among the parameters. Its bias comes next.
  Tensor linear(std::size_t place, const Tensor& x) const {
    return at::linear(x, parameters_[place].second, parameters_[place + 1].second);
  }
  Tensor norm(std::size_t place, const Tensor& x) const {
    return at::layer_norm(x, {x.size(-1)}, parameters_[place].second,
                          parameters_[place + 1].second);
  }

  Tensor mlp() const { return linear(4, linear(2, linear(0, inputs_).relu()).relu()); }

  Tensor transformer() const {
    Tensor x = at::embedding(parameters_[0].second, inputs_);
    std::size_t block = 1;
    for (; block + 2 < parameters_.size(); block += 12) {
      const auto qkv =
          linear(block, x).unflatten(2, {3, kHeads, -1}).permute({2, 0, 3, 1, 4}).unbind();
      const Tensor heads = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]);
      x = norm(block + 8, x + linear(block + 2, heads.transpose(1, 2).flatten(2)));
      x = norm(block + 10, x + linear(block + 6, linear(block + 4, x).relu()));
    }
    return linear(block, x).flatten(0, 1);
  }

  allstep::NamedTensors parameters_;
  Tensor inputs_;
  Tensor labels_;
};

void run(const std::vector<std::string>& arguments) {
  allstep::tune_allocator();
  const auto group = allstep::Group::from_environment({.pin = true});
  const int steps = std::stoi(arguments.at(1));
  const Case trained(arguments[0], group);
  allstep::Replica replica(group, {trained.parameters()}, {}, {});
  allstep::AdamW optimizer(replica, {.lr = 1e-4}, allstep::Sharding::On);

  const auto step = [&] {
    optimizer.zero_grad();
    Tensor loss = trained.loss();
    replica.backward(loss);
    optimizer.step();
    return loss;
  };
  const auto finish = [&] {
    const Tensor& weight = trained.parameters().front().second;
    if (!weight.is_cpu()) weight.flatten()[0].item();
    group.barrier();
    return Clock::now();
  };
  std::ostream report(group.rank() == 0 ? std::cout.rdbuf() : nullptr);

  report << "losses";
  for (int count = 0; count < kWarmUpSteps; ++count) report << ' ' << step().item<double>();
  report << '\n' << std::flush;
  for (char word = 0; ::read(STDIN_FILENO, &word, 1) == 1;) {
    const auto begin = finish();
    for (int count = 0; count < steps; ++count) step();
    const std::chrono::duration<double, std::milli> taken = finish() - begin;
    report << "step " << taken.count() / steps << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "step: " << error.what() << '\n';
    return 1;
  }
}
