#include "launcher/verify/tolerance.h"

#include <algorithm>
#include <array>

namespace allstep::launcher {
namespace {

constexpr auto kPrecisions = std::to_array<Precision>({
    {"float64", 0x1p-52, 1e-9, 1e-6},
    {"float32", 0x1p-23, 1e-4, 3e-2},
    {"float16", 0x1p-10, 5e-3, 0.2},
    {"bfloat16", 0x1p-7, 3e-2, 0.5},
});

/// The control run shows one sample of what rounding does, and another may be so much larger.
constexpr double kMargin = 4;

}  // namespace

const Precision& Precision::of(double epsilon) {
  const auto is_as_coarse = [&](const Precision& type) { return 2 * type.epsilon > epsilon; };
  return *std::find_if(kPrecisions.begin(), kPrecisions.end() - 1, is_as_coarse);
}

double ObservedStep::allowance(Observation::Kind kind) const {
  using enum Observation::Kind;
  // Rounding errors cancel in a sum over many elements, and a count has none of its own.
  const bool is_sum = kind == Layer || kind == Loss || kind == Count;
  double allowed = precision().tolerance / (is_sum ? 10 : 1);
  for (const Observation& each : control) {
    if (each.kind == kind) allowed = std::max(allowed, kMargin * each.value);
  }
  return allowed;
}

const Observation* ObservedStep::first_beyond(Observation::Kind kind) const {
  const double allowed = allowance(kind);
  const auto found = std::ranges::find_if(
      seen, [&](const Observation& each) { return each.kind == kind && each.value > allowed; });
  return found == seen.end() ? nullptr : &*found;
}

const Observation* ObservedStep::first_decisive() const {
  using enum Observation::Kind;
  for (const Observation::Kind kind : {Schedule, Weight, Gradient, Buffer}) {
    if (const Observation* found = first_beyond(kind)) return found;
  }
  return nullptr;
}

std::vector<ObservedStep> steps_in(std::span<const Observation> seen,
                                   std::span<const Observation> control) {
  const auto step_from = [&](auto start) {
    return std::ranges::find(start, seen.end(), Observation::Kind::Step, &Observation::kind);
  };
  std::vector<ObservedStep> steps;
  for (auto first = step_from(seen.begin()); first != seen.end();) {
    const auto next = step_from(first + 1);
    steps.push_back({{first, next}, control});
    first = next;
  }
  return steps;
}

}  // namespace allstep::launcher
