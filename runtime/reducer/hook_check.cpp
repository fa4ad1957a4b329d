#include "runtime/reducer/hook_check.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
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
    changes = changes || (before.defined() && before.layout() == at::kStrided &&
                          (!after.at(0).is_same(before) || before._version() != version));
    return after;
  }

  std::unique_ptr<FunctionPreHook> hook;
  bool changes = false;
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
      const auto apply = [&](const at::Tensor& gradient) {
        return (*watcher->hook)({gradient.to(parameter.options(), false, /*copy=*/true)})[0].to(
            at::kDouble);
      };
      // A large gradient shows clipping, and its sum with a small one of the other sign any kink.
      constexpr double kLarge = 1000;
      const at::Generator generator = make_cpu_generator(0);
      const at::Tensor one = at::randn(parameter.sizes(), generator, at::kDouble).mul_(kLarge);
      const at::Tensor other =
          at::randn(parameter.sizes(), generator, at::kDouble).mul_(kLarge / 8).sub_(one / 2);
      const at::Tensor apart = apply(one) + apply(other);
      const double error = (apply(one + other) - apart).norm().item<double>();
      const double rounding = parameter.itemsize() == 2 ? 0.05 : 1e-4;
      if (!(error > rounding * apart.norm().item<double>())) continue;
      throw Error(concat(
          "in the step at ", call.place(), ", a gradient hook of ", parameters_.name(index),
          " is not linear. It sees only this rank's part of the gradient, so the result is not one "
          "process's: use register_post_accumulate_grad_hook(), or change .grad after backward()"));
    }
  }
}

}  // namespace allstep::detail
