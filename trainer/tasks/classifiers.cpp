#include <ATen/ops/batch_norm.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "trainer/tasks/networks.h"

namespace allstep::trainer {
namespace {

using at::Tensor;

/// PyTorch's default for the weights and biases of linear and convolutional layers.
Tensor uniform(at::IntArrayRef shape, std::int64_t fan_in) {
  const double bound = 1 / std::sqrt(fan_in);
  return at::empty(shape).uniform_(-bound, bound);
}

Layer sequence(std::vector<Layer> layers) {
  return [layers = std::move(layers)](Tensor x) {
    for (const Layer& layer : layers) x = layer(x);
    return x;
  };
}

Tensor relu(const Tensor& x) { return x.relu_(); }
Tensor flatten(const Tensor& x) { return x.flatten(1); }

Layer dropout(const Node& root, double probability) {
  return [=](const Tensor& x) {
    return probability > 0 ? at::dropout(x, probability, root.training()) : x;
  };
}

Layer linear(const Node& node, std::int64_t in, std::int64_t out) {
  const Tensor weight = node.parameter("weight", uniform({out, in}, in));
  const Tensor bias = node.parameter("bias", uniform({out}, in));
  return [=](const Tensor& x) { return at::linear(x, weight, bias); };
}

Layer batch_norm(const Node& node, std::int64_t channels, const Blueprint& blueprint) {
  constexpr double kMomentum = 0.1;
  constexpr double kEps = 1e-5;
  const Tensor weight = node.parameter("weight", at::ones({channels}));
  const Tensor bias = node.parameter("bias", at::zeros({channels}));
  const Tensor mean = node.buffer("running_mean", at::zeros({channels}));
  const Tensor variance = node.buffer("running_var", at::ones({channels}));
  const Tensor batches = node.buffer("num_batches_tracked", at::zeros({}, at::kLong));
  return [=, spans_ranks = blueprint.norms_span_ranks](const Tensor& x) {
    // A frozen layer keeps its statistics too, and a single value has none to give.
    const bool learns =
        node.training() && weight.requires_grad() && (spans_ranks || x.numel() > channels);
    if (learns) batches.add_(1);
    return at::batch_norm(x, weight, bias, mean, variance, learns, kMomentum, kEps,
                          /*cudnn_enabled=*/true);
  };
}

/// Convolution and pooling are fastest in this layout, on CPUs and on tensor cores.
Tensor channels_last(const Tensor& x) {
  return at::empty(x.sizes(), x.options(), at::MemoryFormat::ChannelsLast).copy_(x);
}

Layer convolution(const Tensor& weight, const Tensor& bias, std::int64_t stride) {
  return [=](const Tensor& x) { return at::conv2d(x, weight, bias, stride, weight.size(2) / 2); };
}

Layer cnn_convolution(const Node& node, std::int64_t in, std::int64_t out) {
  const Tensor weight = node.parameter("weight", uniform({out, in, 3, 3}, in * 9));
  return convolution(weight, node.parameter("bias", uniform({out}, in * 9)), 1);
}

Layer resnet_convolution(const Node& node, std::int64_t in, std::int64_t out, std::int64_t side,
                         std::int64_t stride) {
  const double spread = std::sqrt(2.0 / static_cast<double>(out * side * side));
  return convolution(node.parameter("weight", at::empty({out, in, side, side}).normal_(0, spread)),
                     {}, stride);
}

Layer residual_block(const Node& node, std::int64_t in, std::int64_t out,
                     const Blueprint& blueprint) {
  const std::int64_t stride = in == out ? 1 : 2;
  const Layer body = sequence({resnet_convolution(node / "conv1", in, out, 3, stride),
                               batch_norm(node / "bn1", out, blueprint), relu,
                               resnet_convolution(node / "conv2", out, out, 3, 1),
                               batch_norm(node / "bn2", out, blueprint)});
  Layer shortcut = std::identity();
  if (in != out) {
    const Node down = node / "downsample";
    shortcut = sequence({resnet_convolution(down / "0", in, out, 1, stride),
                         batch_norm(down / "1", out, blueprint)});
  }
  return [=](const Tensor& x) {
    const Tensor change = body(x);  // First, so that all ranks make their collectives in one order.
    return change.add(shortcut(x)).relu_();
  };
}

}  // namespace

Layer make_mlp(const Node& root, const Blueprint& blueprint) {
  const ModelConfig& config = blueprint.config;
  const Node norms = root / "norms";
  const Node linears = root / "layers";
  std::vector<Layer> layers{flatten};
  std::int64_t width = count_elements(blueprint.signature.input);
  for (std::size_t i = 0; i < config.hidden.size(); ++i) {
    layers.push_back(linear(linears / std::to_string(i), width, config.hidden[i]));
    width = config.hidden[i];
    if (config.batch_norm)
      layers.push_back(batch_norm(norms / std::to_string(i), width, blueprint));
    layers.insert(layers.end(), {relu, dropout(root, config.dropout)});
  }
  layers.push_back(
      linear(linears / std::to_string(config.hidden.size()), width, blueprint.signature.outputs));
  return sequence(std::move(layers));
}

Layer make_cnn(const Node& root, const Blueprint& blueprint) {
  const Shape& input = blueprint.signature.input;
  if (input[1] < 4 || input[2] < 4) {
    refuse("the cnn needs images of at least 4 x 4 pixels, not ", input[2], " x ", input[1]);
  }
  std::vector<Layer> layers{channels_last};
  const auto add_norm = [&](const char* name, std::int64_t channels) {
    if (blueprint.config.batch_norm) layers.push_back(batch_norm(root / name, channels, blueprint));
  };
  // ReLU commutes with max-pooling, after which it has a quarter of the work.
  const Layer pool_and_relu = [](const Tensor& x) { return at::max_pool2d(x, 2).relu(); };
  layers.push_back(cnn_convolution(root / "conv1", input[0], 32));
  add_norm("bn1", 32);
  layers.insert(layers.end(), {pool_and_relu, cnn_convolution(root / "conv2", 32, 64)});
  add_norm("bn2", 64);
  layers.insert(layers.end(), {pool_and_relu, flatten,
                               linear(root / "fc1", 64 * (input[1] / 4) * (input[2] / 4), 128)});
  add_norm("bn3", 128);
  layers.insert(layers.end(), {relu, dropout(root, blueprint.config.dropout),
                               linear(root / "fc2", 128, blueprint.signature.outputs)});
  return sequence(std::move(layers));
}

Layer make_resnet18(const Node& root, const Blueprint& blueprint) {
  std::vector<Layer> layers{
      channels_last, resnet_convolution(root / "conv1", blueprint.signature.input[0], 64, 7, 2),
      batch_norm(root / "bn1", 64, blueprint), relu,
      [](const Tensor& x) { return at::max_pool2d(x, 3, 2, 1); }};
  std::int64_t channels = 64;
  for (int stage = 0; stage < 4; ++stage) {
    const Node node = root / concat("layer", stage + 1);
    for (const char* block : {"0", "1"}) {
      layers.push_back(residual_block(node / block, channels, 64 << stage, blueprint));
      channels = 64 << stage;
    }
  }
  layers.insert(layers.end(), {[](const Tensor& x) { return x.mean({2, 3}); },
                               dropout(root, blueprint.config.dropout),
                               linear(root / "fc", channels, blueprint.signature.outputs)});
  return sequence(std::move(layers));
}

}  // namespace allstep::trainer
