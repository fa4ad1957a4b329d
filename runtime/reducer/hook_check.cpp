#include "runtime/reducer/hook_check.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/randn.h>
#include <allstep/error.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "common/text.h"
#include "runtime/base/generators.h"

namespace allstep::detail {

using torch::autograd::FunctionPreHook;
using torch::autograd::variable_list;
using torch::autograd::impl::hooks;

/// Stands in the place of a hook, and notes whether that has replaced or written to a gradient.
class HookCheck::Watcher final : public FunctionPreHook {
 public:
  explicit Watcher(std::unique_ptr<FunctionPreHook> hook) : hook(std::move(hook)) {}

  variable_list operator()(const variable_list& gradients) override {
    const at::Tensor& before = gradients.at(0);
    const std::int64_t version = before.defined() ? before._version() : 0;
    variable_list after = (*hook)(gradients);
    if (before.defined() && (!after.at(0).is_same(before) || before._version() != version)) {
      changes = true;
      indices = before.is_sparse() ? before.coalesce()._indices().clone() : at::Tensor();
    }
    return after;
  }

  std::unique_ptr<FunctionPreHook> hook;
  bool changes = false;
  at::Tensor indices;  ///< Of the gradient that it has changed, if that was sparse.
};

HookCheck::HookCheck(const Parameters& parameters) : parameters_(parameters) {
  for (int index = 0; index < parameters.count(); ++index) {
    const at::Tensor& parameter = parameters.tensor(index);
    if (!parameter.requires_grad() || hooks(parameter).empty()) continue;
    hooked_.push_back(index);
    for (auto& hook : hooks(parameter)) hook = std::make_unique<Watcher>(std::move(hook));
  }
}

HookCheck::~HookCheck() {
  for (const int index : hooked_) {
    for (auto& hook : hooks(parameters_.tensor(index))) {
      auto* watcher = dynamic_cast<Watcher*>(hook.get());
      if (watcher != nullptr) hook = std::exchange(watcher->hook, nullptr);
    }
  }
}

void HookCheck::verify(const Call& call) const {
  const at::NoGradGuard no_grad;
  for (const int index : hooked_) {
    const at::Tensor& parameter = parameters_.tensor(index);
    for (const auto& hook : hooks(parameter)) {
      const auto* watcher = dynamic_cast<const Watcher*>(hook.get());
      if (watcher == nullptr || !watcher->changes || parameter.numel() == 0) continue;
      const at::Tensor& indices = watcher->indices;
      std::vector<std::int64_t> sizes = parameter.sizes().vec();
      if (indices.defined()) {
        sizes.erase(sizes.begin(), sizes.begin() + indices.size(0));
        sizes.insert(sizes.begin(), indices.size(1));
      }
      const auto apply = [&](const at::Tensor& values) {
        at::Tensor gradient = values.to(parameter.options(), false, /*copy=*/true);
        if (indices.defined()) {
          gradient = at::_sparse_coo_tensor_unsafe(indices.clone(), gradient, parameter.sizes(),
                                                   parameter.options().layout(at::kSparse));
        }
        return (*watcher->hook)({gradient})[0].to(at::kDouble);
      };
      const auto length = [](const at::Tensor& of) {
        return (of.is_sparse() ? of.coalesce()._values() : of).norm().item<double>();
      };
      // A large gradient shows clipping, and its sum with a small one of the other sign any kink.
      constexpr double kLarge = 1000;
      const at::Generator generator = make_cpu_generator(0);
      const at::Tensor one = at::randn(sizes, generator, at::kDouble).mul_(kLarge);
      const at::Tensor other =
          at::randn(sizes, generator, at::kDouble).mul_(kLarge / 8).sub_(one / 2);
      const at::Tensor apart = apply(one) + apply(other);
      const double error = length(apply(one + other) - apart);
      const double rounding = parameter.itemsize() == 2 ? 0.05 : 1e-4;
      if (!(error > rounding * length(apart))) continue;
      throw Error(concat(
          "in the step at ", call.place(), ", a gradient hook of ", parameters_.name(index),
          " is not linear. It sees only this rank's part of the gradient, so the result is not one "
          "process's: use register_post_accumulate_grad_hook(), or change .grad after backward()"));
    }
  }
}

}  // namespace allstep::detail
