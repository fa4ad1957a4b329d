#include "runtime/loss/shares.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <cmath>

#include "runtime/loss/reduction.h"

namespace allstep::detail {
namespace {

using torch::autograd::variable_list;

/// A term that is empty on this rank may be NaN, and its gradient infinite.
at::Tensor times_share(const at::Tensor& tensor, const Share& share) {
  if (!share.on_device.defined()) return tensor * share.on_host;
  const at::Tensor factor = share.on_host == 1 ? share.on_device : share.on_device * share.on_host;
  return at::where(factor != 0, tensor * factor, 0);
}

class BranchHook : public torch::autograd::FunctionPostHook {
 public:
  BranchHook(std::size_t operand, Share share) : operand_(operand), share_(std::move(share)) {}

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    variable_list scaled = outputs;
    at::Tensor& gradient = scaled.at(operand_);
    if (!gradient.defined()) return scaled;
    if (share_.is_zero()) {
      gradient = share_.keeps_gradients ? at::zeros_like(gradient) : at::Tensor();
    } else {
      gradient = times_share(gradient, share_).to(gradient.scalar_type());
    }
    return scaled;
  }

 private:
  std::size_t operand_;
  Share share_;
};

bool is_same_edge(const Branch& one, const Branch& other) {
  return one.parent.is_valid() && one.parent.function == other.parent.function &&
         one.operand == other.operand;
}

std::vector<std::size_t> branches_of(std::size_t loss, const Reading& reading) {
  std::vector<std::size_t> branches;
  for (std::size_t index = 0; index < reading.branches.size(); ++index) {
    if (reading.branches[index].loss == loss) branches.push_back(index);
  }
  return branches;
}

/// The share of all of a loss's branches, if they have the same.
std::optional<Share> common_share(std::size_t loss, const Reading& reading,
                                  std::span<const Share> shares) {
  std::optional<Share> common;
  for (std::size_t index = 0; index < shares.size(); ++index) {
    if (reading.branches[index].loss != loss) continue;
    if (common && !common->equals(shares[index])) return std::nullopt;
    common = shares[index];
  }
  return common ? common : Share{1};  // All of its terms are multiplied by 0.
}

/// A loss is the sum of its branches, so one share's branches need no value of their own.
void add_branches(LossSum& sum, const at::Tensor& loss, const Reading& reading,
                  std::span<const Share> shares, const std::vector<std::size_t>& branches) {
  const auto may_be_nan = [&](std::size_t index) {
    return shares[index].is_zero() || shares[index].on_device.defined();
  };
  const bool is_usable =
      loss.is_cpu() ? std::isfinite(number_in(loss)) : std::ranges::none_of(branches, may_be_nan);
  const auto is_empty = [&](std::size_t index) {
    return std::ranges::all_of(
        reading.terms, [&](const LossTerm& term) { return term.branch != index || term.is_empty; });
  };

  std::vector<at::Tensor> values(shares.size());
  const auto evaluate_besides = [&](const Share* base) -> const Share* {
    for (const std::size_t index : branches) {
      if (values[index].defined() || is_empty(index) || (base && base->equals(shares[index])))
        continue;
      values[index] = value_in_loss(reading.branches[index]);
      if (!values[index].defined()) return &shares[index];
    }
    return nullptr;
  };
  const auto first = std::ranges::find_if_not(branches, is_empty);
  const Share* base = is_usable && first != branches.end() ? &shares[*first] : nullptr;
  if (const Share* unknown = evaluate_besides(base)) {
    base = unknown;
    const bool has_empty_mean = std::ranges::any_of(reading.terms, [&](const LossTerm& term) {
      return term.is_empty && term.key.role == Role::Mean &&
             std::ranges::count(branches, term.branch) > 0;
    });
    if (evaluate_besides(base) != nullptr || (loss.is_cpu() ? !is_usable : has_empty_mean)) {
      sum.is_known = false;
      return;
    }
  }
  at::Tensor rest = loss.reshape({}).to(at::kDouble);
  for (const std::size_t index : branches) {
    if (!values[index].defined() || (base && base->equals(shares[index]))) continue;
    sum.add(values[index], shares[index]);
    if (base != nullptr) rest = rest - values[index];
  }
  if (base != nullptr) sum.add(rest, *base);
}

}  // namespace

bool Share::equals(const Share& other) const {
  return std::abs(on_host - other.on_host) <= 1e-14 * on_host && on_device.is_same(other.on_device);
}

std::optional<std::vector<Share>> shares_of_branches(const Reading& reading,
                                                     std::span<const Share> of_terms) {
  std::vector<Share> shares(reading.branches.size(), Share{1});
  std::vector<bool> is_set(shares.size());
  for (std::size_t term = 0; term < of_terms.size(); ++term) {
    const std::size_t branch = reading.terms[term].branch;
    if (is_set[branch] && !shares[branch].equals(of_terms[term])) return std::nullopt;
    shares[branch] = of_terms[term];
    is_set[branch] = true;
  }
  for (std::size_t branch = 1; branch < shares.size(); ++branch) {
    for (std::size_t other = 0; other < branch; ++other) {
      if (is_same_edge(reading.branches[branch], reading.branches[other]) &&
          !shares[branch].equals(shares[other])) {
        return std::nullopt;
      }
    }
  }
  return shares;
}

ScaledBranches::ScaledBranches(std::size_t losses, const Reading& reading,
                               std::span<const Share> shares) {
  bool needs_hooks = false;
  for (std::size_t loss = 0; loss < losses; ++loss) {
    const std::optional<Share> common = common_share(loss, reading, shares);
    needs_hooks = needs_hooks || !common;
    seeds_.push_back(common.value_or(Share()));
  }
  // Under a division by a count of 0, a seed of 0 would turn into NaN.
  for (std::size_t index = 0; index < shares.size(); ++index) {
    needs_hooks = needs_hooks ||
                  (shares[index].on_device.defined() && reading.branches[index].parent.is_valid());
  }
  if (!needs_hooks) return;

  // Losses may have nodes in common, so all that hooks apply to get one seed.
  const auto largest = std::ranges::max_element(shares, {}, &Share::on_host);
  const double seed = largest->on_host;
  for (std::size_t index = 0; index < shares.size(); ++index) {
    const Branch& branch = reading.branches[index];
    if (!branch.parent.is_valid()) continue;
    seeds_[branch.loss] = {seed};
    const auto earlier = std::span(reading.branches).first(index);
    if (seed == 0 || shares[index].equals({seed}) ||
        std::ranges::any_of(earlier,
                            [&](const Branch& other) { return is_same_edge(branch, other); })) {
      continue;
    }
    Share relative = shares[index];
    relative.on_host /= seed;
    hooks_.emplace_back(branch.parent,
                        branch.parent.function->add_post_hook(
                            std::make_unique<BranchHook>(branch.operand, std::move(relative))));
  }
}

ScaledBranches::~ScaledBranches() {
  for (const auto& [parent, key] : hooks_) parent.function->del_post_hook(key);
}

void LossSum::add(const at::Tensor& value, const Share& share) {
  if (share.is_zero()) return;
  if (value.is_cpu() && !share.on_device.defined()) {
    on_host += share.on_host * number_in(value);
    return;
  }
  const at::Tensor number = value.detach().reshape({});
  if (share.on_device.defined()) {
    const at::Tensor part = times_share(number, share).to(at::kDouble);
    on_device = on_device.defined() ? on_device + part : part;
  } else if (on_device.defined()) {
    on_device.add_(number, share.on_host);
  } else {
    on_device = number.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
    if (share.on_host != 1) on_device.mul_(share.on_host);
  }
}

void LossSum::add(std::span<const LabelledLoss> losses, const Reading& reading,
                  std::span<const Share> shares) {
  for (std::size_t loss = 0; loss < losses.size(); ++loss) {
    if (std::ranges::count(reading.branches, loss, &Branch::loss) == 0) continue;
    if (const std::optional<Share> common = common_share(loss, reading, shares)) {
      add(losses[loss].loss, *common);
    } else {
      add_branches(*this, losses[loss].loss.detach(), reading, shares, branches_of(loss, reading));
    }
  }
}

at::Tensor value_in_loss(const Branch& branch) {
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  try {
    at::Tensor value = value_of(branch.edge);
    if (!value.defined()) return value;
    value = value.detach().reshape({}).to(at::kDouble) * branch.scale;
    for (const at::Tensor& factor : branch.times) value = value * factor.reshape({});
    for (const at::Tensor& divisor : branch.over) value = value / divisor.reshape({});
    return value;
  } catch (const HiddenFromReading&) {
    return {};
  }
}

}  // namespace allstep::detail
