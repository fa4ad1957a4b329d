#include "runtime/nn/batch_norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/batch_norm_backward_elemt.h>
#include <ATen/ops/batch_norm_backward_reduce.h>
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/batch_norm_gather_stats_with_counts.h>
#include <ATen/ops/batch_norm_stats.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/div.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <numeric>
#include <utility>
#include <vector>

#include "common/text.h"
#include "runtime/context/autograd.h"
#include "runtime/context/graph_collectives.h"
#include "runtime/context/training_context.h"

namespace allstep::detail {
namespace {

struct Normalised {
  at::Tensor output;
  CollectiveBackward backward;  ///< Of the input, the weight and the bias, given the first two.
};

at::ScalarType statistics_type(const at::Tensor& input) {
  return c10::promoteTypes(input.scalar_type(), at::kFloat);
}

at::Tensor converted(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.defined() ? tensor.to(type) : tensor;
}

/// Moves the running statistics towards a batch's, unless `usable` is defined and false.
void update_running(const NormLayer& layer, const at::Tensor& mean, const at::Tensor& variance,
                    const at::Tensor& usable) {
  if (!layer.running_mean.defined() && !layer.running_var.defined()) return;
  const at::Tensor rate =
      layer.momentum ? at::Tensor()
                     : at::div(at::scalar_tensor(1, mean.scalar_type()), layer.batches_tracked);
  for (const auto& [running, value] :
       {std::pair(layer.running_mean, mean), std::pair(layer.running_var, variance)}) {
    if (!running.defined()) continue;
    const at::Tensor wide = running.to(value.scalar_type());
    const at::Tensor goal = usable.defined() ? at::where(usable, value, wide) : value;
    rate.defined() ? wide.lerp_(goal, rate) : wide.lerp_(goal, *layer.momentum);
    if (!wide.is_same(running)) running.copy_(wide);
  }
}

struct Moments {
  at::Tensor count;
  at::Tensor mean;
  at::Tensor variance;  ///< Biased.
};

/// Combines the ranks' means and variances, which unlike sums of squares does not cancel.
Moments global_moments(const Group& group, const at::Tensor& input, const Call& call) {
  const at::Tensor mine = input.new_zeros({3, input.size(1)}, at::kDouble);
  if (input.numel() > 0) {
    const auto [mean, variance] = at::batch_norm_update_stats(input, {}, {}, 0);
    mine[0].fill_(input.numel() / input.size(1));
    mine[1].copy_(mean);
    mine[2].copy_(variance);
  }
  const std::vector<at::Tensor> all = group.all_gather(mine, call).unbind(1);
  const at::Tensor count = all[0].sum(0);
  const at::Tensor shares = all[0] / count.clamp_min(1);
  const at::Tensor mean = (shares * all[1]).sum(0);
  return {count, mean, (shares * (all[2] + (all[1] - mean).square())).sum(0)};
}

std::vector<at::Tensor> backward_on_cpu(const Group& group, const at::Tensor& input,
                                        const at::Tensor& weight, const Moments& moments,
                                        double eps, const at::Tensor& gradient, const Call& call) {
  const at::ScalarType type = statistics_type(input);
  std::vector<std::int64_t> shape(input.dim(), 1);
  shape[1] = input.size(1);
  const auto per_channel = [&](const at::Tensor& values) { return values.to(type).view(shape); };
  std::vector<std::int64_t> others(input.dim() - 1);
  std::iota(others.begin() + 1, others.end(), 2);

  const at::Tensor inverse_std = (moments.variance + eps).rsqrt();
  const at::Tensor normalised = (input - per_channel(moments.mean)).mul_(per_channel(inverse_std));
  const at::Tensor of_weight = (normalised * gradient).sum(others);
  const at::Tensor of_bias = gradient.sum(others, /*keepdim=*/false, type);

  const at::Tensor means = at::stack({of_weight, of_bias});
  group.all_reduce(means, ReduceOp::Sum, call);
  means.div_(moments.count.clamp_min(1));
  const at::Tensor of_input =
      normalised.mul_(per_channel(-means[0]))
          .add_(gradient)
          .sub_(per_channel(means[1]))
          .mul_(per_channel(weight.defined() ? inverse_std * weight : inverse_std));
  return {of_input, of_weight, of_bias};
}

Normalised normalise_on_cpu(const Group& group, const at::Tensor& input, const NormLayer& layer,
                            const Call& forward, const Call& backward) {
  const at::ScalarType type = statistics_type(input);
  const Moments moments = global_moments(group, input.to(type), forward);
  const auto count = moments.count[0].item<double>();
  if (count == 1) {
    throw Error(concat("SyncBatchNorm at ", forward.place(), " has one value per channel on all ",
                       "ranks together: set the sampler's min_batch to 2"));
  }
  if (count > 1) update_running(layer, moments.mean, moments.variance * (count / (count - 1)), {});
  const at::Tensor output =
      at::batch_norm(input, converted(layer.weight, type), converted(layer.bias, type),
                     moments.mean.to(type), moments.variance.to(type), /*training=*/false,
                     /*momentum=*/0, layer.eps, /*cudnn_enabled=*/false);
  return {output.to(input.scalar_type()),
          [=, eps = layer.eps](const at::Tensor& gradient, const std::vector<at::Tensor>& saved) {
            return backward_on_cpu(group, saved[0], saved[1], moments, eps, gradient, backward);
          }};
}

/// A layout that CUDA's kernels read without a copy, if the tensor has one.
at::MemoryFormat kernel_format(const at::Tensor& input) {
  if (input.is_contiguous()) return at::MemoryFormat::Contiguous;
  for (const auto format : {at::MemoryFormat::ChannelsLast, at::MemoryFormat::ChannelsLast3d}) {
    if (input.is_contiguous(format)) return format;
  }
  return at::MemoryFormat::Contiguous;
}

struct DeviceStatistics {
  at::Tensor mean;
  at::Tensor inverse_std;
  at::Tensor counts;  ///< Of each rank, as int32.
};

/// This rank's means, inverse deviations and count, end to end.
at::Tensor local_statistics(const at::Tensor& input, double eps) {
  const std::int64_t channels = input.size(1);
  if (input.numel() == 0) {
    // The merging kernel divides by each inverse deviation, and by the count so far. This count
    // keeps that finite, weighs nothing, and is 0 once it is an integer.
    constexpr double kAlmostNone = 1e-20;
    at::Tensor neutral = input.new_ones({2 * channels + 1}, statistics_type(input));
    neutral[-1].fill_(kAlmostNone);
    return neutral;
  }
  const auto [mean, inverse_std] = at::batch_norm_stats(input, eps);
  return at::cat({mean, inverse_std, mean.new_full({1}, input.numel() / channels)});
}

DeviceStatistics global_statistics(const Group& group, const at::Tensor& input,
                                   const NormLayer& layer, const Call& call) {
  const std::int64_t channels = input.size(1);
  const at::Tensor mine = local_statistics(input, layer.eps);
  const at::Tensor all = group.all_gather(mine, call);
  const at::Tensor counts = all.select(1, 2 * channels);
  const auto merge = [&](const at::Tensor& running_mean, const at::Tensor& running_var,
                         double momentum) {
    const auto [mean, inverse_std] = at::batch_norm_gather_stats_with_counts(
        input, all.narrow(1, 0, channels), all.narrow(1, channels, channels), running_mean,
        running_var, momentum, layer.eps, counts);
    return DeviceStatistics{mean, inverse_std, counts.to(at::kInt)};
  };
  // The kernel wants counts in the type of the running statistics, and spoils these if all ranks
  // together have fewer than two values. Only a rank that has two can rule that out without a wait.
  const bool has_two = input.numel() / channels > 1;
  const auto fits = [&](const at::Tensor& running) {
    return running.defined() && running.scalar_type() == all.scalar_type();
  };
  if (has_two && layer.momentum && fits(layer.running_mean) && fits(layer.running_var)) {
    return merge(layer.running_mean, layer.running_var, *layer.momentum);
  }
  // With a momentum of 1 the kernel leaves the batch's statistics in any finite memory.
  const at::Tensor mean = mine.narrow(0, 0, channels);
  const at::Tensor variance = mine.narrow(0, channels, channels);
  DeviceStatistics statistics = merge(mean, variance, /*momentum=*/1);
  update_running(layer, mean, variance, has_two ? at::Tensor() : counts.sum().gt(1.5));
  return statistics;
}

std::vector<at::Tensor> backward_on_device(const Group& group, const at::Tensor& saved_input,
                                           const at::Tensor& saved_weight,
                                           const DeviceStatistics& statistics,
                                           const at::Tensor& of_output, const Call& call) {
  const auto& [mean, inverse_std, counts] = statistics;
  const std::int64_t channels = saved_input.size(1);
  if (saved_input.numel() == 0) {
    group.all_reduce(mean.new_zeros({2 * channels}), ReduceOp::Sum, call);
    return {at::empty_like(saved_input), mean.new_zeros({channels}), mean.new_zeros({channels})};
  }
  const at::MemoryFormat format = kernel_format(saved_input);
  const at::Tensor input = saved_input.contiguous(format);
  const at::Tensor gradient = of_output.contiguous(format);
  const at::Tensor weight =
      saved_weight.defined() ? saved_weight.to(mean.scalar_type()).contiguous() : at::Tensor();
  // The bias's gradient is the first sum, so the kernel need not be asked for it.
  const auto [of_bias, centred_sum, of_weight, unused] = at::batch_norm_backward_reduce(
      gradient, input, mean, inverse_std, weight, /*input_g=*/true, weight.defined(),
      /*bias_g=*/false);
  const at::Tensor sums = at::cat({of_bias, centred_sum});
  group.all_reduce(sums, ReduceOp::Sum, call);
  return {at::batch_norm_backward_elemt(gradient, input, mean, inverse_std, weight,
                                        sums.narrow(0, 0, channels),
                                        sums.narrow(0, channels, channels), counts),
          weight.defined() ? of_weight : at::Tensor(), of_bias};
}

Normalised normalise_on_device(const Group& group, const at::Tensor& any_input,
                               const NormLayer& layer, const Call& forward, const Call& backward) {
  const at::Tensor input = any_input.contiguous(kernel_format(any_input));
  const DeviceStatistics statistics = global_statistics(group, input, layer, forward);
  const auto for_kernel = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(statistics_type(input)).contiguous() : tensor;
  };
  return {input.numel() == 0
              ? at::empty_like(input)
              : at::batch_norm_elemt(input, for_kernel(layer.weight), for_kernel(layer.bias),
                                     statistics.mean, statistics.inverse_std, layer.eps),
          [=](const at::Tensor& gradient, const std::vector<at::Tensor>& saved) {
            return backward_on_device(group, saved[0], saved[1], statistics, gradient, backward);
          }};
}

}  // namespace

at::Tensor sync_batch_norm(const Group& group, const at::Tensor& input, const NormLayer& layer,
                           const Call& call) {
  if (input.dim() < 2 || input.size(1) == 0) {
    throw Error(concat("SyncBatchNorm at ", call.place(), " needs [batch, channels, ...], not ",
                       input.sizes()));
  }
  // A device's kernels would read past the end.
  for (const auto* tensor : {&layer.weight, &layer.bias, &layer.running_mean, &layer.running_var}) {
    if (tensor->defined() && tensor->numel() != input.size(1)) {
      throw Error(concat("SyncBatchNorm ", layer.name, " at ", call.place(), " has ",
                         tensor->numel(), " channels, but its input is ", input.sizes()));
    }
  }
  note_graph_collective(group);
  const Call forward = call.as_part_of_model(concat("layer ", layer.name, ", a SyncBatchNorm"));
  const Call backward = call.as_part_of_model(concat("backward of ", forward.label));
  Normalised result;
  {
    const at::NoGradGuard no_grad;
    result = input.is_cpu() ? normalise_on_cpu(group, input, layer, forward, backward)
                            : normalise_on_device(group, input, layer, forward, backward);
  }
  at::Tensor output = result.output.variable_data();
  if (any_needs_gradient({input, layer.weight, layer.bias})) {
    set_collective_backward(group, output, {input, layer.weight, layer.bias}, {input, layer.weight},
                            std::move(result.backward));
  }
  return output;
}

std::string name_new_layer(const Group& group) {
  return concat("number ", ++TrainingContext::of(group.state()).batch_norms_made);
}

std::string name_layer_of_replica(const Group& group, const std::string& path) {
  return concat(path, path.empty() ? "" : " ", "of replica ",
                TrainingContext::of(group.state()).replicas_made + 1);
}

}  // namespace allstep::detail
