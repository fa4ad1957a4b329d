#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <torch/version.h>

#include <array>
#include <optional>
#include <ranges>
#include <vector>

#include "runtime/kernels/kernels.h"
#include "runtime/kernels/master_update.h"

namespace allstep::detail {
namespace {

using Tensors = std::vector<at::Tensor>;

void replace_all(const Tensors& targets, const Tensors& gradients, const Factor& scale) {
  if (targets.empty()) return;
  at::_foreach_copy_(targets, gradients);
  if (scale.on_host != 1) at::_foreach_mul_(targets, scale.on_host);
  if (scale.on_device.defined()) at::_foreach_mul_(targets, scale.on_device);
}

void add_all(const Tensors& targets, const Tensors& gradients, const Factor& scale) {
  if (targets.empty()) return;
  at::_foreach_add_(
      targets, scale.on_device.defined() ? at::_foreach_mul(gradients, scale.on_device) : gradients,
      scale.on_host);
}

/// In torch 2.11, _fused_sgd_() on a CPU leaves most 16-bit weights unchanged. 2.14 is right.
constexpr bool kCpuSgdIgnoresHalf = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14;

class AtenKernels final : public Kernels {
 public:
  explicit AtenKernels(at::Device device) : device_(device) {}

  bool prefers_batches() const override { return true; }

  Check store(std::span<const Transfer> transfers, const Factor& scale) override {
    std::array<Tensors, 2> targets;
    std::array<Tensors, 2> gradients;
    for (const Transfer& transfer : transfers) {
      // One odd tensor in a list would make ATen take all of them one by one.
      if (!same_memory_order(transfer.target, transfer.gradient) ||
          (scale.on_device.defined() && transfer.target.itemsize() == 2)) {
        store_alone(transfer, scale);
        continue;
      }
      targets.at(transfer.add).push_back(transfer.target);
      gradients.at(transfer.add).push_back(transfer.gradient);
    }
    replace_all(targets[0], gradients[0], scale);
    add_all(targets[1], gradients[1], scale);
    return Check::NotMade;
  }

  at::Tensor measure(std::span<const at::Tensor> runs, Offsets /*partials*/) override {
    if (runs.empty()) return at::zeros({}, at::dtype(at::kDouble).device(device_));
    const Tensors each =
        at::_foreach_norm(at::TensorList(runs.data(), runs.size()), 2, at::kDouble);
    const at::Tensor norms = each.size() == 1 ? each[0].unsqueeze(0) : at::stack(each);
    return norms.dot(norms);
  }

  // The fused operators take their divisor in float32.
  bool divides(at::ScalarType type) const override { return type != at::kDouble; }
  bool stores_quotient() const override { return true; }

  void update(const UpdateBatch& batch, const UpdatePass& pass) override {
    if (batch.runs.empty()) return;
    if (batch.runs[0].master.defined()) return update_with_masters(batch, pass);
    const auto [weights, gradients, masters, moments, steps, divisor, found_inf] =
        FusedArguments(batch, pass);
    const UpdateRule& rule = batch.rule;
    if (rule.algorithm == Algorithm::Sgd) {
      // Without dampening a first step is like any other, and torch warns of one without momentum.
      const bool first = batch.first && rule.beta1 != 0 && rule.dampening != 0;
      const bool widens = kCpuSgdIgnoresHalf && !device_.is_cuda() && weights[0].itemsize() == 2;
      const std::array lists{&weights, &gradients, &moments[0]};
      std::array<Tensors, 3> used{weights, gradients, moments[0]};
      for (at::Tensor& tensor : used | std::views::join) {
        if (widens) tensor = tensor.to(at::kFloat);
      }
      at::_fused_sgd_(used[0], used[1], used[2], rule.weight_decay, rule.beta1, rule.lr,
                      rule.dampening, rule.nesterov, /*maximize=*/false, first, divisor, found_inf);
      for (std::size_t kind = 0; widens && kind < used.size(); ++kind) {
        if (!used[kind].empty()) at::_foreach_copy_(*lists[kind], used[kind]);
      }
    } else if (rule.algorithm == Algorithm::Adam) {
      at::_fused_adam_(weights, gradients, moments[0], moments[1], {}, steps, rule.lr, rule.beta1,
                       rule.beta2, rule.weight_decay, rule.eps, /*amsgrad=*/false,
                       /*maximize=*/false, divisor, found_inf);
    } else {
      at::_fused_adamw_(weights, gradients, moments[0], moments[1], {}, steps, rule.lr, rule.beta1,
                        rule.beta2, rule.weight_decay, rule.eps, /*amsgrad=*/false,
                        /*maximize=*/false, divisor, found_inf);
    }
  }

 private:
  at::Device device_;
};

}  // namespace

FusedArguments::FusedArguments(const UpdateBatch& batch, const UpdatePass& pass) {
  for (const Run& run : batch.runs) {
    weights.push_back(run.weight);
    gradients.push_back(run.gradient);
    steps.push_back(run.steps);
    if (run.master.defined()) masters.push_back(run.master);
    for (const int kind : {0, 1}) {
      if (run.moments.at(kind).defined()) moments.at(kind).push_back(run.moments.at(kind));
    }
  }
  if (pass.divisor.defined()) divisor = pass.divisor.to(at::kFloat);
  if (pass.found_inf.defined()) found_inf = pass.found_inf;
}

at::Tensor unrounded(const at::Tensor& factor, const at::Tensor& other) {
  const bool rounds = !other.is_cpu() && other.itemsize() == 2 && other.dim() > 0;
  return rounds ? factor.view({1}) : factor;
}

std::unique_ptr<Kernels> aten_kernels(at::Device device) {
  return std::make_unique<AtenKernels>(device);
}

bool same_memory_order(const at::Tensor& dense, const at::Tensor& other) {
  if (other.layout() != at::kStrided || other.scalar_type() != dense.scalar_type() ||
      other.is_neg() || other._is_zerotensor() ||
      other.key_set().has_any(
          c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::DeferredInit}))) {
    return false;
  }
  for (std::int64_t dim = 0; dim < dense.dim(); ++dim) {
    if (dense.size(dim) > 1 && dense.stride(dim) != other.stride(dim)) return false;
  }
  return true;
}

void store_alone(const Transfer& transfer, const Factor& scale) {
  const auto& [gradient, target, add] = transfer;
  const at::Tensor scaled =
      scale.on_device.defined() ? gradient.mul(unrounded(scale.on_device, gradient)) : gradient;
  if (add || scale.on_host != 1 || gradient.layout() != at::kStrided) {
    (add ? target : target.zero_()).add_(scaled, scale.on_host);
  } else {
    target.copy_(scaled);
  }
}

}  // namespace allstep::detail
