#include <ATen/ops/addmm.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "trainer/tasks/networks.h"

namespace allstep::trainer {
namespace {

using at::Tensor;

constexpr double kSpread = 0.02;

Tensor normal(const Node& node, at::IntArrayRef shape, double spread = kSpread) {
  return node.parameter("weight", at::empty(shape).normal_(0, spread));
}

/// GPT-2 stores its linear layers as [in, out].
Layer projection(const Node& node, std::int64_t in, std::int64_t out, double spread = kSpread) {
  const Tensor weight = normal(node, {in, out}, spread);
  const Tensor bias = node.parameter("bias", at::zeros({out}));
  return [=](const Tensor& x) {
    return at::addmm(bias, x.flatten(0, 1), weight).view({x.size(0), x.size(1), out});
  };
}

Layer layer_norm(const Node& node, std::int64_t width) {
  const Tensor weight = node.parameter("weight", at::ones({width}));
  const Tensor bias = node.parameter("bias", at::zeros({width}));
  return [=](const Tensor& x) { return at::layer_norm(x, {width}, weight, bias); };
}

/// The initial spread of the layers that add to the residual stream, which keeps that stream's
/// variance from growing with depth.
double residual_spread(const ModelConfig& config) { return kSpread / std::sqrt(2 * config.layers); }

Layer attention(const Node& node, const ModelConfig& config) {
  const Layer in = projection(node / "c_attn", config.width, 3 * config.width);
  const Layer out =
      projection(node / "c_proj", config.width, config.width, residual_spread(config));
  return [=, heads = config.heads, dropout = config.dropout](const Tensor& x) {
    const auto parts =
        in(x).unflatten(2, {3, heads, x.size(2) / heads}).permute({2, 0, 3, 1, 4}).unbind();
    const Tensor mixed =
        at::scaled_dot_product_attention(parts[0], parts[1], parts[2], std::nullopt,
                                         node.training() ? dropout : 0, /*is_causal=*/true);
    return out(mixed.transpose(1, 2).flatten(2));
  };
}

Layer feed_forward(const Node& node, const ModelConfig& config) {
  const Layer in = projection(node / "c_fc", config.width, 4 * config.width);
  const Layer out =
      projection(node / "c_proj", 4 * config.width, config.width, residual_spread(config));
  return [=](const Tensor& x) { return out(at::gelu(in(x), "tanh")); };
}

struct Branch {
  Layer norm;
  Layer body;
};

}  // namespace

Layer make_gpt(const Node& root, const Blueprint& blueprint) {
  const ModelConfig& config = blueprint.config;
  const Node transformer = root / "transformer";
  const Tensor words = normal(transformer / "wte", {blueprint.signature.outputs, config.width});
  const Tensor positions = normal(transformer / "wpe", {config.context, config.width});
  const Node blocks = transformer / "h";
  std::vector<Branch> branches;
  for (std::int64_t i = 0; i < config.layers; ++i) {
    const Node block = blocks / std::to_string(i);
    branches.push_back(
        {layer_norm(block / "ln_1", config.width), attention(block / "attn", config)});
    branches.push_back(
        {layer_norm(block / "ln_2", config.width), feed_forward(block / "mlp", config)});
  }
  const Layer last_norm = layer_norm(transformer / "ln_f", config.width);
  (root / "lm_head").parameter("weight", words);

  return [=, probability = config.dropout](const Tensor& tokens) {
    const auto dropout = [&](const Tensor& x) {
      return at::dropout(x, probability, root.training());
    };
    Tensor x = dropout(at::embedding(words, tokens).add(positions.narrow(0, 0, tokens.size(1))));
    for (const Branch& branch : branches) x = x.add(dropout(branch.body(branch.norm(x))));
    return at::linear(last_norm(x), words);
  };
}

}  // namespace allstep::trainer
