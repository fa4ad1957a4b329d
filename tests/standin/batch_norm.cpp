// The batch norm operators that only GPUs have. They insist on what CUDA's kernels assume about
// types and layouts, and give the NaNs that those give.

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <cstdint>
#include <numeric>
#include <optional>
#include <tuple>
#include <vector>

#include "tests/standin/launch.h"

namespace allstep::standin {
namespace {

using OptionalTensor = const std::optional<at::Tensor>&;

at::ScalarType accumulated(at::ScalarType type) { return at::promote_types(type, at::kFloat); }

void expect_type(const char* name, const at::Tensor& tensor, at::ScalarType type) {
  TORCH_CHECK(!tensor.defined() || tensor.scalar_type() == type, "Expected ", name,
              " to have type ", type, " but got ", tensor.scalar_type());
}

void expect_per_channel(const char* name, const at::Tensor& tensor, const at::Tensor& input,
                        at::ScalarType type) {
  expect_type(name, tensor, type);
  TORCH_CHECK(!tensor.defined() ||
                  (tensor.dim() == 1 && tensor.size(0) == input.size(1) && tensor.is_contiguous()),
              name, " must be contiguous, with one value per channel");
}

/// CUDA fails to reshape an empty input, or to launch no blocks.
void expect_input(const at::Tensor& input) {
  TORCH_CHECK(input.dim() >= 2 && input.numel() > 0, "batch norm needs a non-empty input");
}

/// Some releases choose the channels-last kernel by the gradient alone, and then misread the input.
void expect_gradient(const at::Tensor& gradient, const at::Tensor& input) {
  expect_input(input);
  expect_type("grad_output", gradient, input.scalar_type());
  TORCH_CHECK(gradient.sizes() == input.sizes() && gradient.is_non_overlapping_and_dense() &&
                  gradient.is_contiguous() == input.is_contiguous(),
              "the gradient must have the input's shape and layout");
}

/// A weight has the input's type, or the one in which that is accumulated.
at::ScalarType weight_type(const at::Tensor& input, const at::Tensor& weight) {
  return weight.defined() && weight.scalar_type() == input.scalar_type()
             ? input.scalar_type()
             : accumulated(input.scalar_type());
}

std::vector<std::int64_t> all_but_channels(const at::Tensor& input) {
  std::vector<std::int64_t> dims(input.dim() - 1);
  std::iota(dims.begin() + 1, dims.end(), 2);
  return dims;
}

at::Tensor along_channels(const at::Tensor& values, const at::Tensor& input) {
  std::vector<std::int64_t> shape(input.dim(), 1);
  shape[1] = input.size(1);
  return values.to(accumulated(input.scalar_type())).view(shape);
}

std::tuple<at::Tensor, at::Tensor> norm_stats(const at::Tensor& input, double eps) {
  expect_input(input);
  const at::Tensor values = input.to(accumulated(input.scalar_type()));
  const at::Tensor mean = values.mean(all_but_channels(input));
  const at::Tensor variance =
      (values - along_channels(mean, input)).square().mean(all_but_channels(input)) + eps;
  return {mean, variance.rsqrt().masked_fill(variance == 0, 0)};
}

// Ranks are merged in order, with the count so far kept as an integer.
std::tuple<at::Tensor, at::Tensor> norm_gather(const at::Tensor& input, const at::Tensor& means,
                                               const at::Tensor& inverse_stds,
                                               OptionalTensor maybe_mean, OptionalTensor maybe_var,
                                               double momentum, double eps,
                                               const at::Tensor& counts) {
  const at::Tensor running_mean = maybe_mean.value_or(at::Tensor());
  const at::Tensor running_var = maybe_var.value_or(at::Tensor());
  const at::ScalarType type = (running_mean.defined() ? running_mean : input).scalar_type();
  expect_type("mean", means, accumulated(type));
  expect_type("invstd", inverse_stds, accumulated(type));
  expect_type("running_var", running_var, type);
  expect_type("counts", counts, type);
  TORCH_CHECK(means.dim() == 2 && means.sizes() == inverse_stds.sizes() && counts.dim() == 1 &&
                  counts.size(0) == means.size(0),
              "there must be a row of statistics and a count for each rank");

  at::Tensor mean = means.new_zeros({means.size(1)});
  at::Tensor squares = means.new_zeros({means.size(1)});
  std::int64_t total = 0;
  for (std::int64_t rank = 0; rank < means.size(0); ++rank) {
    const at::Tensor count = counts[rank].to(means.scalar_type());
    const at::Tensor inverse_total = (count + total).reciprocal();
    squares += (inverse_stds[rank].reciprocal().square() - eps) * count +
               (mean - means[rank]).square() * total * count * inverse_total;
    mean = inverse_total * total * mean + inverse_total * count * means[rank];
    total = static_cast<std::int64_t>((count + total).item<double>());
  }
  if (running_mean.defined()) running_mean.copy_((1 - momentum) * running_mean + momentum * mean);
  if (running_var.defined()) {
    running_var.copy_((1 - momentum) * running_var + momentum * (squares / (total - 1)));
  }
  return {mean, (squares / total + eps).rsqrt()};
}

at::Tensor norm_elements(const at::Tensor& input, OptionalTensor maybe_weight,
                         OptionalTensor maybe_bias, const at::Tensor& mean,
                         const at::Tensor& inverse_std, double /*eps*/) {
  const at::Tensor weight = maybe_weight.value_or(at::Tensor());
  const at::Tensor bias = maybe_bias.value_or(at::Tensor());
  expect_input(input);
  const at::ScalarType type = weight_type(input, weight.defined() ? weight : bias);
  expect_per_channel("weight", weight, input, type);
  expect_per_channel("bias", bias, input, type);
  expect_per_channel("mean", mean, input, accumulated(type));
  expect_per_channel("invstd", inverse_std, input, accumulated(type));
  at::Tensor output = (input - along_channels(mean, input)) * along_channels(inverse_std, input);
  if (weight.defined()) output *= along_channels(weight, input);
  if (bias.defined()) output += along_channels(bias, input);
  return at::empty_like(input).copy_(output);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> norm_backward_sums(
    const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& mean,
    const at::Tensor& inverse_std, OptionalTensor maybe_weight, bool for_input, bool for_weight,
    bool for_bias) {
  const at::Tensor weight = maybe_weight.value_or(at::Tensor());
  expect_gradient(gradient, input);
  const at::ScalarType type = weight_type(input, weight);
  expect_per_channel("weight", weight, input, type);
  expect_per_channel("mean", mean, input, accumulated(type));
  expect_per_channel("invstd", inverse_std, input, accumulated(type));
  TORCH_CHECK(weight.defined() || !(for_weight || for_bias),
              "the gradients of weight and bias take their type from the weight");
  const at::Tensor sum = gradient.to(accumulated(type)).sum(all_but_channels(input));
  const at::Tensor centred =
      (gradient * (input - along_channels(mean, input))).sum(all_but_channels(input));
  const at::Tensor none;
  return {for_input ? sum : none, for_input ? centred : none,
          for_weight ? (centred * inverse_std).to(type) : none,
          for_bias ? sum.to(type).clone() : none};
}

at::Tensor norm_backward_elements(const at::Tensor& gradient, const at::Tensor& input,
                                  const at::Tensor& mean, const at::Tensor& inverse_std,
                                  OptionalTensor maybe_weight, const at::Tensor& sum,
                                  const at::Tensor& centred_sum, const at::Tensor& counts) {
  const at::Tensor weight = maybe_weight.value_or(at::Tensor());
  expect_gradient(gradient, input);
  const at::ScalarType type = accumulated(input.scalar_type());
  expect_per_channel("weight", weight, input, type);
  expect_per_channel("mean", mean, input, type);
  expect_per_channel("invstd", inverse_std, input, type);
  expect_per_channel("sum_dy", sum, input, type);
  expect_per_channel("sum_dy_xmu", centred_sum, input, type);
  expect_type("count", counts, at::kInt);
  TORCH_CHECK(counts.is_contiguous(), "the counts are read through a pointer");
  const double share = 1.0 / counts.sum().item<double>();
  const at::Tensor slope = along_channels(inverse_std.square() * centred_sum * share, input);
  const at::Tensor scale =
      along_channels(weight.defined() ? weight * inverse_std : inverse_std, input);
  return at::empty_like(input).copy_((gradient - along_channels(sum * share, input) -
                                      (input - along_channels(mean, input)) * slope) *
                                     scale);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("batch_norm_stats", on_host<norm_stats>());
  library.impl("batch_norm_gather_stats_with_counts", on_host<norm_gather>());
  library.impl("batch_norm_elemt", on_host<norm_elements>());
  library.impl("batch_norm_backward_reduce", on_host<norm_backward_sums>());
  library.impl("batch_norm_backward_elemt", on_host<norm_backward_elements>());
}

}  // namespace
}  // namespace allstep::standin
