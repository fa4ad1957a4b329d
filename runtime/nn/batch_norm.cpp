#include "runtime/nn/batch_norm.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/batch_norm_backward_elemt.h>
#include <ATen/ops/batch_norm_backward_reduce.h>
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/batch_norm_gather_stats_with_counts.h>
#include <ATen/ops/batch_norm_native.h>
#include <ATen/ops/batch_norm_stats.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/div.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <functional>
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
  /// Collective. The gradients of the input, the weight and the bias.
  std::function<std::vector<at::Tensor>(const at::Tensor& input, const at::Tensor& weight,
                                        const at::Tensor& of_output, const Call& call)>
      backward;
};

at::ScalarType statistics_type(const at::Tensor& input) {
  return c10::promoteTypes(input.scalar_type(), at::kFloat);
}

at::Tensor converted(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.defined() ? tensor.to(type) : tensor;
}

/// A layout that the kernels read without a copy, if the tensor has one.
at::MemoryFormat kernel_format(const at::Tensor& input) {
  if (input.is_contiguous()) return at::MemoryFormat::Contiguous;
  for (const auto format : {at::MemoryFormat::ChannelsLast, at::MemoryFormat::ChannelsLast3d}) {
    if (input.is_contiguous(format)) return format;
  }
  return at::MemoryFormat::Contiguous;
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
  double count;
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
  return {count[0].item<double>(), mean, (shares * (all[2] + (all[1] - mean).square())).sum(0)};
}

/// Collective. Backward on a rank that had no samples.
std::vector<at::Tensor> backward_without_rows(const Group& group, const at::Tensor& input,
                                              const Call& call) {
  const std::int64_t channels = input.size(1);
  const at::TensorOptions options = input.options().dtype(statistics_type(input));
  group.all_reduce(at::zeros({2 * channels}, options), ReduceOp::Sum, call);
  return {at::empty_like(input), at::zeros({channels}, options), at::zeros({channels}, options)};
}

// LibTorch's kernels for evaluation do each pass over the batch, given the global statistics.
std::vector<at::Tensor> backward_on_cpu(const Group& group, const Moments& moments, double eps,
                                        const at::Tensor& saved_input, const at::Tensor& weight,
                                        const at::Tensor& of_output, const Call& call) {
  const at::ScalarType type = statistics_type(saved_input);
  const at::MemoryFormat format = kernel_format(saved_input);
  const at::Tensor input = saved_input.to(type).contiguous(format);
  const at::Tensor gradient = of_output.to(type).contiguous(format);
  const at::Tensor mean = moments.mean.to(type);
  const at::Tensor variance = moments.variance.to(type);
  const at::Tensor scale = (variance + eps).rsqrt_();
  if (weight.defined()) scale.mul_(weight);
  const auto [unused, of_weight, of_bias] = at::native_batch_norm_backward(
      gradient, input, scale, mean, variance, {}, {}, /*train=*/false, eps, {false, true, true});

  const at::Tensor sums = at::cat({of_weight, of_bias});
  group.all_reduce(sums, ReduceOp::Sum, call);
  const at::Tensor factors = sums.view({2, -1}).mul_(scale).div_(-moments.count);
  std::vector<std::int64_t> per_channel(input.dim(), 1);
  per_channel[1] = input.size(1);
  const at::Tensor of_input = at::batch_norm(input, factors[0], factors[1], mean, variance,
                                             /*training=*/false, /*momentum=*/0, eps,
                                             /*cudnn_enabled=*/false)
                                  .addcmul_(gradient, scale.view(per_channel));
  return {of_input, of_weight, of_bias};
}

Normalised normalise_on_cpu(const Group& group, const at::Tensor& input, const NormLayer& layer,
                            const Call& forward) {
  const at::ScalarType type = statistics_type(input);
  const Moments moments = global_moments(group, input.to(type), forward);
  const double count = moments.count;
  if (count == 1) {
    throw Error(concat("BatchNorm at ", forward.place(), " has one value per channel on all ",
                       "ranks together: set the sampler's min_batch to 2"));
  }
  if (count > 1) update_running(layer, moments.mean, moments.variance * (count / (count - 1)), {});
  const at::Tensor output =
      at::batch_norm(input, converted(layer.weight, type), converted(layer.bias, type),
                     moments.mean.to(type), moments.variance.to(type), /*training=*/false,
                     /*momentum=*/0, layer.eps, /*cudnn_enabled=*/false);
  return {output.to(input.scalar_type()),
          std::bind_front(backward_on_cpu, group, moments, layer.eps)};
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

std::vector<at::Tensor> backward_on_device(const Group& group, const DeviceStatistics& statistics,
                                           const at::Tensor& saved_input,
                                           const at::Tensor& saved_weight,
                                           const at::Tensor& of_output, const Call& call) {
  const auto& [mean, inverse_std, counts] = statistics;
  const std::int64_t channels = saved_input.size(1);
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
                               const NormLayer& layer, const Call& forward) {
  const at::Tensor input = any_input.contiguous(kernel_format(any_input));
  const DeviceStatistics statistics = global_statistics(group, input, layer, forward);
  const auto for_kernel = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(statistics_type(input)).contiguous() : tensor;
  };
  return {input.numel() == 0
              ? at::empty_like(input)
              : at::batch_norm_elemt(input, for_kernel(layer.weight), for_kernel(layer.bias),
                                     statistics.mean, statistics.inverse_std, layer.eps),
          std::bind_front(backward_on_device, group, statistics)};
}

Normalised normalise(const Group& group, const at::Tensor& input, const NormLayer& layer,
                     const Call& call) {
  const at::NoGradGuard no_grad;
  return input.is_cpu() ? normalise_on_cpu(group, input, layer, call)
                        : normalise_on_device(group, input, layer, call);
}

/// What a stock layer does, past StockNorm's kernel.
at::Tensor normalise_alone(const at::Tensor& input, const NormLayer& layer, const Call& call) {
  if (input.numel() == input.size(1)) {
    throw Error(concat("BatchNorm at ", call.place(), " has one value per channel in a ",
                       "micro-batch: set the sampler's min_batch to 2"));
  }
  const bool averages = !layer.momentum && layer.batches_tracked.defined();
  const double momentum =
      averages ? 1 / layer.batches_tracked.item<double>() : layer.momentum.value_or(0);
  return at::native::batch_norm(input, layer.weight, layer.bias, layer.running_mean,
                                layer.running_var, /*training=*/true, momentum, layer.eps,
                                at::globalContext().userEnabledCuDNN());
}

/// The label of a collective that an idle rank attends, which does not know the layer's name.
Call as_served(const Call& call) { return call.as_part_of_model("a BatchNorm layer"); }

/// Collective. Meets the other ranks, and says what to do if they are elsewhere.
NormMeetings::Outcome meet_for_layer(const Group& group, const NormRequest& request, bool has_rows,
                                     const Call& call) {
  constexpr const char* kAdvice =
      "\nIn training mode BatchNorm sees the global batch, so all ranks that have samples run the "
      "same layers, and the others go straight to skip(). Call eval() before one rank runs the "
      "model alone, or make the Replica with batch_norm=\"local\".";
  try {
    return NormMeetings::of(group).request(group, request, has_rows, call);
  } catch (const MismatchError& error) {
    throw MismatchError(concat(error.what(), kAdvice), error.calls());
  } catch (const PeerError& error) {
    using Cause = PeerError::Cause;
    if (error.cause() != Cause::Left && error.cause() != Cause::TimedOut) throw;
    throw error.with_advice(kAdvice);
  }
}

void check_shapes(const at::Tensor& input, const NormLayer& layer, const Call& call) {
  if (input.dim() < 2 || input.size(1) == 0) {
    throw Error(concat("BatchNorm at ", call.place(), " needs [batch, channels, ...], not ",
                       input.sizes()));
  }
  // A device's kernels would read past the end.
  for (const auto* tensor : {&layer.weight, &layer.bias, &layer.running_mean, &layer.running_var}) {
    if (tensor->defined() && tensor->numel() != input.size(1)) {
      throw Error(concat("BatchNorm layer ", layer.name, " at ", call.place(), " has ",
                         tensor->numel(), " channels, but its input is ", input.sizes()));
    }
  }
}

}  // namespace

at::Tensor sync_batch_norm(const Group& group, const at::Tensor& input, const NormLayer& layer,
                           const Call& call) {
  check_shapes(input, layer, call);
  if (TrainingContext::of(group.state()).graph_collectives.norms_are_local) {
    return normalise_alone(input, layer, call);
  }
  note_graph_collective(group);
  // Grad mode is in the label so that an evaluation on one rank never pairs with another's step.
  const Call forward = call.as_part_of_model(
      concat("BatchNorm layer ", layer.name, at::GradMode::is_enabled() ? "" : ", without grad"));
  NormRequest request{.layer = id_of_layer(layer.name),
                      .channels = input.size(1),
                      .type = statistics_type(input),
                      .on_cpu = input.is_cpu(),
                      .updates_running = layer.running_mean.defined(),
                      .momentum = layer.momentum,
                      .eps = layer.eps};
  const bool has_rows = input.numel() > 0;
  const NormMeetings::Outcome meeting = meet_for_layer(group, request, has_rows, forward);
  Normalised result = normalise(group, input, layer, meeting.any_idle ? as_served(call) : forward);
  at::Tensor output = result.output.variable_data();
  if (!any_needs_gradient({input, layer.weight, layer.bias})) return output;

  request.backward_of = meeting.number;
  request.updates_running = false;
  set_collective_backward(group, output, {input, layer.weight, layer.bias}, {input, layer.weight},
                          [group, request, has_rows, with_rows = std::move(result.backward),
                           backward = forward.as(concat("backward of ", forward.label))](
                              const at::Tensor& gradient, const std::vector<at::Tensor>& saved) {
                            const bool any_idle =
                                meet_for_layer(group, request, has_rows, backward).any_idle;
                            // An idle rank sends its buckets at the end of the step, so the others'
                            // must wait too.
                            if (!any_idle) announce_graph_collective(group);
                            const Call labelled = any_idle ? as_served(backward) : backward;
                            return has_rows ? with_rows(saved[0], saved[1], gradient, labelled)
                                            : backward_without_rows(group, saved[0], labelled);
                          });
  return output;
}

void serve_batch_norm(const Group& group, const NormRequest& request, const SyncedLayer& layer,
                      const Call& call) {
  const at::Device device = request.on_cpu ? at::Device(at::kCPU) : group.device();
  const at::Tensor input = at::empty({0, request.channels}, at::device(device).dtype(request.type));
  if (request.backward_of != 0) {
    backward_without_rows(group, input, as_served(call));
    return;
  }
  if (layer.batches_tracked.defined()) layer.batches_tracked.add_(1);
  normalise(group, input,
            {.running_mean = layer.running_mean,
             .running_var = layer.running_var,
             .momentum = request.momentum,
             .batches_tracked = layer.batches_tracked,
             .eps = request.eps},
            as_served(call));
}

bool is_running_statistic(std::string_view name) {
  return name.ends_with("running_mean") || name.ends_with("running_var") ||
         name.ends_with("num_batches_tracked");
}

std::string name_new_layer(const Group& group) {
  return concat("number ", ++TrainingContext::of(group.state()).batch_norms_made);
}

}  // namespace allstep::detail
