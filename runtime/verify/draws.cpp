#include "runtime/verify/draws.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/special_ndtri.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>
#include <unistd.h>

#include <algorithm>
#include <numbers>

#include "common/hash.h"
#include "common/text.h"
#include "runtime/base/generators.h"

namespace allstep::detail {
namespace {

thread_local bool is_collating = false;

/// Evenly spread along the last dimension, and the same along all others.
at::Tensor same_for_each_row(at::IntArrayRef sizes) {
  const at::Tensor index =
      sizes.size() < 2 ? at::scalar_tensor(0, at::kDouble) : at::arange(sizes.back(), at::kDouble);
  return (index * std::numbers::phi + 0.6).frac();
}

/// A hash of each element's indices, so that it does not depend on how far a dimension is padded.
at::Tensor hashed_indices(std::uint64_t seed, const std::vector<std::int64_t>& rows,
                          at::IntArrayRef sizes) {
  const auto scramble = [](at::Tensor hash) {
    for (const std::uint64_t odd : {0x9e3779b97f4a7c15, 0xbf58476d1ce4e5b9, 0x94d049bb133111eb}) {
      hash = hash.bitwise_xor(hash.bitwise_right_shift(31)) * static_cast<std::int64_t>(odd);
    }
    return hash;
  };
  at::Tensor hash = scramble(at::tensor(rows) + static_cast<std::int64_t>(seed));
  for (const std::int64_t size : sizes.slice(1)) {
    hash = scramble(hash.unsqueeze(-1) + at::arange(size, at::kLong));
  }
  constexpr std::int64_t kLevels = 1 << 23;  // So that float32 does not round a number up to 1.
  return (hash.bitwise_right_shift(40).bitwise_and(kLevels - 1).to(at::kDouble) + 0.5) / kLevels;
}

using Arguments = c10::ArrayRef<c10::IValue>;
/// Turns uniform numbers into those of an operator's distribution.
using Quantile = at::Tensor (*)(const at::Tensor& uniform, Arguments arguments);

at::Tensor as_number(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().cpu()
                          : at::scalar_tensor(value.toScalar(), at::kDouble);
}

at::Tensor uniform_quantile(const at::Tensor& uniform, Arguments given) {
  return as_number(given[1]) + uniform * (as_number(given[2]) - as_number(given[1]));
}

at::Tensor integer_quantile(const at::Tensor& uniform, Arguments given) {
  return uniform_quantile(uniform, given).floor();
}

at::Tensor normal_quantile(const at::Tensor& uniform, Arguments given) {
  return as_number(given[1]) + at::special_ndtri(uniform) * as_number(given[2]);
}

at::Tensor bernoulli_quantile(const at::Tensor& uniform, Arguments given) {
  return uniform < as_number(given[1]);
}

at::Tensor exponential_quantile(const at::Tensor& uniform, Arguments given) {
  return -(-uniform).log1p() / as_number(given[1]);
}

/// Stands before the backends' kernels of one random operator.
class DrawKernel : public c10::OperatorKernel {
 public:
  /// `quantile` is for an operator that fills its first argument, and is null for any other.
  DrawKernel(Draws& draws, Quantile quantile) : draws_(draws), quantile_(quantile) {}

  void operator()(const c10::OperatorHandle& operation, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const std::size_t count = operation.schema().arguments().size();
    const at::Tensor result = draw(operation.schema().name(), torch::jit::last(*stack, count));
    if (!result.defined()) {
      const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, kKey);
      return operation.redispatchBoxed(keys & below, stack);
    }
    torch::jit::drop(*stack, count);
    stack->emplace_back(result);
  }

  static constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;

 private:
  /// Undefined if the operator is to draw by itself.
  at::Tensor draw(const std::string& name, Arguments given) {
    if (std::ranges::any_of(given, &c10::IValue::isGenerator) || !draws_.depend_on_rank())
      return {};
    if (name == "aten::randperm") {
      // Not the identity, so that pairs of samples, as in mixup, show their dependence on the
      // split.
      const std::int64_t size = given[0].toInt();
      return given.back().toTensor().resize_({size}).copy_(at::arange(size, at::kLong).flip(0));
    }
    if (quantile_ == nullptr || (quantile_ == integer_quantile && given[2].isNone())) {
      draws_.doubt(name);
      return {};
    }
    const at::Tensor& target = given[0].toTensor();
    if (target.requires_grad() || target.is_meta() || target.is_complex()) return {};
    const at::Tensor uniform = draws_.uniform(name, target.sizes());
    return uniform.defined() ? target.copy_(quantile_(uniform, given)) : uniform;
  }

  Draws& draws_;
  Quantile quantile_;
};

}  // namespace

Draws::Draws(Doubt doubt) : doubt_(std::move(doubt)), process_(getpid()) {}

void Draws::set_collating(bool on) { is_collating = on; }

void Draws::notice_batch(std::int64_t samples, const Split& split) {
  const std::lock_guard lock(mutex_);
  split_ = split;
  batch_sizes_.insert(samples);
  share_sizes_.insert(split.count(samples, split.rank));
}

void Draws::expect(const DrawLog& reference) {
  const std::lock_guard lock(mutex_);
  is_reference_ = false;
  log_ = reference;
}

DrawLog Draws::end_step() {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, left] : log_) {
    const auto has_share = [&](std::int64_t rows) { return split_.count(rows, split_.rank) > 0; };
    if (!is_reference_ && std::ranges::any_of(left, has_share)) doubt_(split(key, " ")[0]);
  }
  ++step_;
  drawn_ = 0;
  return std::exchange(log_, {});
}

bool Draws::depend_on_rank() const {
  return is_collating || (initial_seed() == own_seed_ && getpid() == process_);
}

std::optional<std::vector<std::int64_t>> Draws::positions_of(const std::string& key,
                                                             std::int64_t rows) {
  std::deque<std::int64_t>& logged = log_[key];
  if (is_reference_) {
    if (!batch_sizes_.contains(rows)) return std::nullopt;
    logged.push_back(rows);
    return split_.positions(rows);
  }
  // This rank has not drawn for batches of which it had no share.
  for (auto& [_, left] : log_) {
    for (; !left.empty() && split_.count(left.front(), split_.rank) == 0; left.pop_front())
      ++drawn_;
  }
  if (logged.empty()) return std::nullopt;
  std::vector<std::int64_t> positions = split_.positions(logged.front());
  if (std::ssize(positions) != rows) {
    if (rows != logged.front()) return std::nullopt;
    doubt_(split(key, " ")[0]);  // Its first dimension only happens to have the batch's size.
    positions = Split().positions(rows);
  }
  logged.pop_front();
  return positions;
}

at::Tensor Draws::uniform(const std::string& operation, at::IntArrayRef sizes) {
  if (is_collating) return same_for_each_row(sizes);
  const std::lock_guard lock(mutex_);
  if (batch_sizes_.empty()) {
    doubt_(operation);
    return {};
  }
  if (!sizes.empty() && sizes[0] > 0) {
    if (const auto rows = positions_of(concat(operation, ' ', sizes.size()), sizes[0])) {
      return hashed_indices(mix(step_, drawn_++), *rows, sizes);
    }
  }
  if (sizes.size() > 1 && split_.ranks > 1 && share_sizes_.contains(sizes.back())) {
    doubt_(operation);  // The samples may lie along the last dimension.
  }
  return same_for_each_row(sizes);
}

void intercept_draws(Draws& draws) {
  static auto* const kernels =
      new torch::Library(torch::Library::IMPL, "aten", DrawKernel::kKey, __FILE__, __LINE__);
  const auto intercept = [&](const char* name, Quantile quantile) {
    kernels->impl(name, torch::CppFunction::makeFromBoxedFunctor(
                            std::make_unique<DrawKernel>(draws, quantile)));
  };
  // rand(), randn_like(), randint() and most others come down to these.
  intercept("uniform_", uniform_quantile);
  intercept("random_.from", integer_quantile);
  intercept("normal_", normal_quantile);
  intercept("bernoulli_.float", bernoulli_quantile);
  intercept("bernoulli_.Tensor", bernoulli_quantile);
  intercept("exponential_", exponential_quantile);
  for (const char* name :
       {"randperm.generator_out", "random_.to", "normal.Tensor_float", "normal.float_Tensor",
        "normal.Tensor_Tensor", "multinomial", "poisson", "binomial", "_standard_gamma",
        "_sample_dirichlet", "cauchy_", "geometric_", "log_normal_", "rrelu_with_noise"}) {
    intercept(name, nullptr);
  }
}

}  // namespace allstep::detail
