// The collectives that are part of a model's graph.

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <allstep/gather.h>

#include <algorithm>
#include <numeric>

#include "common/text.h"
#include "runtime/group/group_state.h"
#include "runtime/nn/batch_norm.h"
#include "runtime/reducer/autograd.h"

namespace allstep {
namespace detail {
namespace {

struct Moments {
  at::Tensor count;  ///< A tensor, so that the host need not wait for the device.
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

void update_running(const at::Tensor& running, const at::Tensor& value, const at::Tensor& rate) {
  if (running.defined()) running.copy_(running.to(at::kDouble).lerp(value, rate));
}

at::Tensor converted(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.defined() ? tensor.to(type) : tensor;
}

std::vector<at::Tensor> batch_norm_backward(const Group& group, const at::Tensor& input,
                                            const at::Tensor& weight, const Moments& moments,
                                            double eps, const at::Tensor& gradient,
                                            const Call& call) {
  const at::ScalarType type = at::promote_types(input.scalar_type(), at::kFloat);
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

bool any_needs_gradient(const std::vector<at::Tensor>& tensors) {
  return at::GradMode::is_enabled() && std::ranges::any_of(tensors, [](const at::Tensor& tensor) {
           return tensor.defined() && tensor.requires_grad();
         });
}

}  // namespace

at::Tensor sync_batch_norm(const Group& group, const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias, const at::Tensor& running_mean,
                           const at::Tensor& running_var, double momentum, double eps,
                           const Call& call) {
  if (input.dim() < 2 || input.size(1) == 0) {
    throw Error(concat("SyncBatchNorm at ", call.place(), " needs [batch, channels, ...], not ",
                       input.sizes()));
  }
  ++group.state().graph_collectives_run;
  Moments moments;
  at::Tensor output;
  {
    const at::NoGradGuard no_grad;
    const at::ScalarType type = at::promote_types(input.scalar_type(), at::kFloat);
    moments = global_moments(group, input.to(type), call.as_part_of_model("SyncBatchNorm"));
    if (input.is_cpu() && moments.count[0].item<double>() == 1) {
      throw Error(concat("SyncBatchNorm at ", call.place(), " has one value per channel on all ",
                         "ranks together: set the sampler's min_batch to 2"));
    }
    const at::Tensor rate = moments.count.gt(1).to(at::kDouble) * momentum;
    update_running(running_mean, moments.mean, rate);
    update_running(running_var, moments.variance * moments.count / (moments.count - 1).clamp_min(1),
                   rate);
    output = at::batch_norm(input, converted(weight, type), converted(bias, type),
                            moments.mean.to(type), moments.variance.to(type), /*training=*/false,
                            /*momentum=*/0, eps, /*cudnn_enabled=*/true)
                 .to(input.scalar_type())
                 .variable_data();
  }
  if (any_needs_gradient({input, weight, bias})) {
    const Call backward_call = call.as_part_of_model("SyncBatchNorm backward");
    set_collective_backward(group, output, {input, weight, bias}, {input, weight},
                            [=](const at::Tensor& gradient, const std::vector<at::Tensor>& saved) {
                              return batch_norm_backward(group, saved[0], saved[1], moments, eps,
                                                         gradient, backward_call);
                            });
  }
  return output;
}

}  // namespace detail

GatheredRows gather_with_grad(const Group& group, const at::Tensor& rows, const Call& call) {
  using detail::concat;
  if (!rows.defined() || rows.dim() == 0) {
    throw Error(concat("gather_with_grad() at ", call.place(), " needs a tensor with rows"));
  }
  ++group.state().graph_collectives_run;
  // The label makes rows of another shape on some rank a mismatch.
  const Call labelled = call.as_part_of_model(
      concat("gather_with_grad of ", rows.scalar_type(), rows.sizes().slice(1)));
  std::vector<std::int64_t> counts(group.size() + 1);
  counts[group.rank()] = rows.size(0);
  counts.back() = detail::any_needs_gradient({rows});
  counts = group.state().reduce(std::move(counts), ReduceOp::Max, labelled);
  const bool differentiable = counts.back() != 0;
  counts.pop_back();

  std::vector<std::int64_t> shape = rows.sizes().vec();
  shape[0] = std::ranges::max(counts);
  const at::Tensor padded = rows.new_zeros(shape);
  padded.narrow(0, 0, rows.size(0)).copy_(rows.detach());
  std::vector<at::Tensor> parts = group.all_gather(padded, labelled).unbind();
  for (int rank = 0; rank < group.size(); ++rank) {
    parts[rank] = parts[rank].narrow(0, 0, counts[rank]);
  }
  GatheredRows result{at::cat(parts),
                      std::reduce(counts.begin(), counts.begin() + group.rank(), std::int64_t{0})};
  if (differentiable) {
    detail::set_collective_backward(
        group, result.rows, {rows}, {},
        [=, offset = result.offset, count = rows.size(0)](const at::Tensor& gradient, const auto&) {
          const at::Tensor sum = gradient.clone(at::MemoryFormat::Contiguous);
          group.all_reduce(sum, ReduceOp::Sum, labelled);
          return std::vector{sum.narrow(0, offset, count)};
        });
  }
  return result;
}

}  // namespace allstep
