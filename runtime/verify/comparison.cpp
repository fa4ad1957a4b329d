#include "runtime/verify/comparison.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <ranges>

#include "common/text.h"
#include "runtime/verify/forward_log.h"

namespace allstep::detail {
namespace {

using Measured = Observation::Kind;

/// A gradient that should be zero is all rounding, like that of a bias before BatchNorm. So each
/// counts as at least this part of the whole gradient.
constexpr double kLeastGradient = 0.05;
/// For the same reason, a buffer's elements count as at least this large.
constexpr double kLeastElement = 1e-3;

double norm_of(const at::Tensor& tensor) { return as_doubles(tensor).norm().item<double>(); }

double relative(double difference, double scale) {
  return difference == 0 ? 0 : difference / scale;
}

double distance_between(const at::Tensor& own, const at::Tensor& reference, double least_norm = 0) {
  if (own.numel() != reference.numel()) return 1;
  // Buffers hold infinities on purpose, as masks and as the start of a minimum.
  const at::Tensor left = as_doubles(own).nan_to_num(1e30, 1e30, -1e30);
  const at::Tensor right = as_doubles(reference).nan_to_num(1e30, 1e30, -1e30);
  return relative(norm_of(left - right), std::max({norm_of(left), norm_of(right), least_norm}));
}

std::string both_values(const auto& own, const auto& reference) {
  return concat(std::setprecision(8), reference, " in one process, and ", own, " on the ranks");
}

double distance_between_means(const at::Tensor& own, const at::Tensor& reference) {
  const auto mean = [](const at::Tensor& sums, ForwardLog::Sum which) {
    return relative(sums[which].item<double>(), sums[ForwardLog::Count].item<double>());
  };
  const auto part = [&](ForwardLog::Sum which, ForwardLog::Sum scale) {
    return relative(std::abs(mean(own, which) - mean(reference, which)),
                    std::max(mean(own, scale), mean(reference, scale)));
  };
  return std::max({part(ForwardLog::Values, ForwardLog::Magnitudes),
                   part(ForwardLog::Magnitudes, ForwardLog::Magnitudes),
                   part(ForwardLog::Squares, ForwardLog::Squares)});
}

void compare_layers(const StepRecord& own, const StepRecord& reference,
                    std::vector<Observation>& seen) {
  for (const auto& [key, sums] : own.layers) {
    const at::Tensor expected = find_tensor(reference.layers, key);
    if (!expected.defined()) continue;
    const std::size_t end = key.find(kSourceSeparator);
    Observation layer{Measured::Layer, distance_between_means(sums, expected), key.substr(0, end),
                      key.substr(end + 1)};
    const double factor = (sums[ForwardLog::Count] / expected[ForwardLog::Count]).item<double>();
    // What does not depend on the samples, such as a position's embedding, is there once a rank.
    if (factor != 1 && layer.value > std::sqrt(own.epsilon) / 16) {
      layer.kind = Measured::Shape;
      layer.value = factor;
    }
    seen.push_back(std::move(layer));
  }
}

void compare_state_of_forward(const StepRecord& own, const StepRecord& reference,
                              std::vector<Observation>& seen) {
  for (const auto& [name, value] : own.attributes) {
    const at::Tensor expected = find_tensor(reference.attributes, name);
    if (!expected.defined()) continue;
    seen.push_back({Measured::Attribute, distance_between(value, expected), name,
                    both_values(value.item<double>(), expected.item<double>())});
  }
  for (const auto& [name, state] : own.generators) {
    const at::Tensor expected = find_tensor(reference.generators, name);
    if (!expected.defined() || !state.equal(expected)) {
      seen.push_back({Measured::Doubt, 0, "the random numbers of " + name});
    }
  }
}

void compare_losses(const StepRecord& own, const StepRecord& reference,
                    std::vector<Observation>& seen) {
  seen.push_back({Measured::Count,
                  distance_between(at::tensor(own.counts), at::tensor(reference.counts)), "",
                  both_values(join(own.counts, " and "), join(reference.counts, " and "))});
  if (!own.loss.defined() || !reference.loss.defined() || own.loss.isnan().item<bool>()) return;
  seen.push_back({Measured::Loss, distance_between(own.loss, reference.loss), "",
                  both_values(own.loss.item<double>(), reference.loss.item<double>())});
}

void compare_gradients(const StepRecord& own, const StepRecord& reference,
                       std::vector<Observation>& seen) {
  NamedTensors all = own.gradients;
  double expected_squares = 0;
  for (const auto& [name, expected] : reference.gradients) {
    expected_squares += std::pow(norm_of(expected), 2);
    if (!find_tensor(own.gradients, name).defined())
      all.emplace_back(name, at::zeros_like(expected));
  }
  double own_squares = 0;
  double product = 0;
  // From the last parameter to the first, which is roughly the order of backward.
  for (const auto& [name, gradient] : all | std::views::reverse) {
    at::Tensor expected = find_tensor(reference.gradients, name);
    if (!expected.defined()) expected = at::zeros_like(gradient);
    const double least = kLeastGradient * std::sqrt(expected_squares);
    seen.push_back({Measured::Gradient, distance_between(gradient, expected, least), name});
    if (gradient.numel() != expected.numel()) continue;
    own_squares += std::pow(norm_of(gradient), 2);
    product += as_doubles(gradient).dot(as_doubles(expected)).item<double>();
  }
  const double factor = product / expected_squares;
  const double rest = std::sqrt(std::max(0.0, own_squares / expected_squares - factor * factor));
  if (rest < 0.05 * std::abs(factor - 1)) seen.push_back({Measured::Factor, factor});
}

void compare_buffers(const StepRecord& own, const StepRecord& reference,
                     std::vector<Observation>& seen) {
  for (const auto& [name, buffer] : own.buffers) {
    const at::Tensor expected = find_tensor(reference.buffers, name);
    // A buffer of another size is a cache, which follows the shape of this rank's share.
    if (!expected.defined() || expected.numel() != buffer.numel()) continue;
    const double least = kLeastElement * std::sqrt(static_cast<double>(buffer.numel()));
    seen.push_back(
        {Measured::Buffer, distance_between(buffer, expected, least), name,
         buffer.numel() == 1 ? both_values(buffer.item<double>(), expected.item<double>()) : ""});
  }
}

}  // namespace

void Comparison::compare_weights(const StepRecord& own, const StepRecord& reference,
                                 std::vector<Observation>& seen) {
  for (const auto& [name, weight] : own.weights) {
    const at::Tensor expected = find_tensor(reference.weights, name);
    if (!expected.defined()) continue;
    auto& [own_first, expected_first] = first_weights_[name];
    if (!own_first.defined() || own_first.numel() != weight.numel() ||
        expected.numel() != weight.numel()) {
      seen.push_back({Measured::Weight, distance_between(weight, expected), name});
      own_first = as_doubles(weight);
      expected_first = as_doubles(expected).clone();
      continue;
    }
    const at::Tensor moved = as_doubles(weight) - own_first;
    const at::Tensor expected_move = as_doubles(expected) - expected_first;
    const double rounding = 4 * epsilon_of(weight.scalar_type()) * norm_of(expected);
    const double difference = std::max(norm_of(moved - expected_move) - rounding, 0.0);
    seen.push_back({Measured::Weight,
                    relative(difference, std::max(norm_of(moved), norm_of(expected_move))), name,
                    both_values(norm_of(moved), norm_of(expected_move))});
  }
}

void Comparison::compare(const StepRecord& own, const StepRecord& reference,
                         std::vector<Observation>& seen) {
  compare_weights(own, reference, seen);
  compare_layers(own, reference, seen);
  compare_state_of_forward(own, reference, seen);
  // A share's gradient can overflow float16 where the whole batch's does not, and the other way.
  const bool may_overflow = own.epsilon == epsilon_of(at::kHalf);
  if (own.applies != reference.applies && may_overflow) {
    seen.push_back({Measured::Obstacle, 0,
                    "float16 has overflowed in only one of the runs, which then skipped a step; "
                    "start with a lower loss scale"});
  } else if (!reference.has_overflowed() && !(own.has_overflowed() && may_overflow)) {
    compare_losses(own, reference, seen);
    compare_gradients(own, reference, seen);
  }
  compare_buffers(own, reference, seen);
}

}  // namespace allstep::detail
