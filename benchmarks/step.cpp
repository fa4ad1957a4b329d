// allstep's worker in step.py: times training steps, and between them forward and backward alone.
//
//   step CASE.safetensors KIND sharded|unsharded|unverified STEPS [CHECKPOINT_FOLDER]
//
// Each byte that a rank reads starts a block of STEPS. With a folder, saves are timed instead.

#include <ATen/TensorOperators.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <allstep/allocator.h>
#include <allstep/checkpoints.h>
#include <allstep/optimizers.h>
#include <allstep/safetensors.h>
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <utility>

namespace {

using at::Tensor;
using Clock = std::chrono::steady_clock;

constexpr int kWarmUpSteps = 4;
constexpr int kSaves = 9;
constexpr std::int64_t kHeads = 6;

/// The networks of step_models.py, on the weights and the batch that it wrote.
class Case {
 public:
  Case(const std::string& file, std::string kind, const allstep::Group& group)
      : kind_(std::move(kind)) {
    for (const auto& [name, stored] : allstep::load_safetensors(file)) {
      const bool is_batch = name == "inputs" || name == "targets";
      const Tensor tensor = is_batch ? stored[group.rank()] : stored;
      tensors_[name] = tensor.to(group.device(), tensor.scalar_type(), false, /*copy=*/true);
      if (!is_batch) parameters_.emplace_back(name, tensors_[name].requires_grad_());
    }
    // Files are sorted by name, but modules list their parameters in the order of their use.
    std::ranges::stable_sort(parameters_, {}, [](const auto& named) {
      return named.first.starts_with("layers.") ? std::stoi(named.first.substr(7)) : -1;
    });
  }

  const allstep::NamedTensors& parameters() const { return parameters_; }
  double samples() const { return static_cast<double>(tensors_.at("targets").numel()); }

  Tensor loss() const {
    const Tensor& x = tensors_.at("inputs");
    const Tensor logits = kind_ == "cnn"           ? cnn(x)
                          : kind_ == "transformer" ? transformer(x)
                                                   : mlp(x);
    return at::cross_entropy_loss(logits, tensors_.at("targets"));
  }

 private:
  const Tensor& of(int layer, const char* part) const {
    return tensors_.at("layers." + std::to_string(layer) + part);
  }
  bool has(int layer) const {
    return tensors_.contains("layers." + std::to_string(layer) + ".weight");
  }
  Tensor linear(int layer, const Tensor& x) const {
    return at::linear(x, of(layer, ".weight"), of(layer, ".bias"));
  }
  Tensor norm(int layer, const Tensor& x) const {
    return at::layer_norm(x, {x.size(-1)}, of(layer, ".weight"), of(layer, ".bias"));
  }

  Tensor mlp(Tensor x) const {
    int layer = 0;
    for (; has(layer + 1); ++layer) {
      const Tensor y = linear(layer, x).relu();
      x = kind_ == "residual" ? x.add(y, 0.01) : y;
    }
    return linear(layer, x);
  }

  Tensor cnn(Tensor x) const {
    for (const int layer : {0, 1}) {
      x = at::max_pool2d(at::conv2d(x, of(layer, ".weight"), of(layer, ".bias"), 1, 1).relu(), 2);
    }
    return linear(3, linear(2, x.flatten(1)).relu());
  }

  Tensor transformer(const Tensor& tokens) const {
    Tensor x = at::embedding(of(0, ".weight"), tokens) + of(1, ".weight");
    int layer = 2;
    for (; has(layer + 2); layer += 6) {
      const auto qkv = linear(layer + 1, norm(layer, x))
                           .unflatten(2, {3, kHeads, -1})
                           .permute({2, 0, 3, 1, 4})
                           .unbind();
      const Tensor heads = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, true);
      x = x + linear(layer + 2, heads.transpose(1, 2).flatten(2));
      x = x + linear(layer + 5, at::gelu(linear(layer + 4, norm(layer + 3, x))));
    }
    return linear(layer + 1, norm(layer, x)).flatten(0, 1);
  }

  std::string kind_;
  std::map<std::string, Tensor> tensors_;
  allstep::NamedTensors parameters_;
};

double pss_megabytes() {
  std::ifstream totals("/proc/self/smaps_rollup");
  std::string word;
  while (totals >> word && word != "Pss:") {
  }
  double kibibytes = 0;
  totals >> kibibytes;
  return kibibytes * 1024 / 1e6;
}

/// Milliseconds per call of `action`, until the slowest rank and its device are done.
template <typename Action>
double time_block(const allstep::Group& group, const Tensor& on_device, int calls, Action action) {
  const auto finish = [&] {
    if (!on_device.is_cpu()) on_device.flatten()[0].item();
    group.barrier();
  };
  finish();
  const auto begin = Clock::now();
  for (int call = 0; call < calls; ++call) action();
  finish();
  return std::chrono::duration<double, std::milli>(Clock::now() - begin).count() / calls;
}

void run(const std::vector<std::string>& arguments) {
  allstep::tune_allocator();
  const auto group = allstep::Group::from_environment({.pin = true});
  const int steps = std::stoi(arguments.at(3));
  const Case trained(arguments[0], arguments[1], group);
  const Tensor& weight = trained.parameters().front().second;
  allstep::Replica replica(group, {trained.parameters()},
                           {.verify_replicas = arguments[2] != "unverified"}, {});
  allstep::AdamW optimizer(
      replica, {.lr = 1e-4},
      arguments[2] == "unsharded" ? allstep::Sharding::Off : allstep::Sharding::On);

  std::map<std::string, std::vector<double>> results;
  const auto report = [&] {
    for (const auto& [name, values] : std::exchange(results, {})) {
      if (group.rank() != 0) return;
      std::cout << name;
      for (const double value : values) std::cout << ' ' << std::setprecision(9) << value;
      std::cout << '\n' << std::flush;
    }
  };
  const auto step = [&](const auto& look) {
    optimizer.zero_grad();
    Tensor loss = trained.loss();
    look();
    replica.backward(loss, trained.samples());
    look();
    optimizer.step();
    look();
    return loss;
  };
  for (int count = 0; count < kWarmUpSteps; ++count) {
    const Tensor loss = step([&] { results["megabytes"].push_back(pss_megabytes()); });
    results["losses"].push_back(loss.item<double>());
  }
  report();

  if (arguments.size() > 4) {
    allstep::Checkpoints checkpoints(group, {.directory = arguments[4], .keep = 1});
    checkpoints.track("model", replica);
    checkpoints.track("optimizer", optimizer);
    std::size_t bytes = optimizer.state_bytes();
    for (const auto& [name, parameter] : trained.parameters()) bytes += parameter.nbytes();
    const std::vector<char> state(bytes, 1);
    std::vector<char> copy(bytes, 2);
    for (int save = 0; save < kSaves; ++save) {
      step([] {});
      results["copy"].push_back(time_block(group, weight, 1, [&] { copy = state; }));
      step([] {});
      results["save"].push_back(
          time_block(group, weight, 1, [&] { checkpoints.save(replica.steps()); }));
      checkpoints.wait();
    }
    if (copy != state) throw std::logic_error("the copy differs");
    return report();
  }

  const Case plain(arguments[0], arguments[1], group);
  const auto compute = [&] {
    for (const auto& [name, parameter] : plain.parameters()) parameter.mutable_grad().reset();
    plain.loss().backward();
  };
  for (char word = 0; ::read(STDIN_FILENO, &word, 1) == 1; report()) {
    // Wakes the core and fills its caches, which the first of the two blocks would pay for.
    compute();
    results["alone"].push_back(time_block(group, weight, steps, compute));
    results["lock-step"].push_back(time_block(group, weight, steps, [&] {
      compute();
      group.barrier();
    }));
    results["step"].push_back(time_block(group, weight, steps, [&] { step([] {}); }));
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
