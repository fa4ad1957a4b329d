#pragma once

// The update of half-precision parameters through float32 master weights, in one pass. CPUs and
// NVRTC compile this same file, so it uses nothing of the standard library but sqrtf and pow.

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

namespace allstep::detail {

/// An optimizer's step, less what depends on a parameter's count of steps. See UpdateCoefficients.
struct MasterRule {
  double coupled_decay;
  double weight_kept;
  double step_size;
  double momentum;
  double gradient_share;
  double nesterov;  ///< 0 or 1.
  double beta2;
  double eps;
};

/// Elements of one parameter. Adam has both moments, and SGD the first or none.
struct MasterRun {
  void* weight;
  void* gradient;
  float* master;
  float* first_moment;
  float* second_moment;
  const float* steps;
  long long count;
};

/// The argument of one launch, which CUDA limits to 4 KiB. Its work is cut into chunks.
struct MasterLaunch {
  static constexpr int kMostRuns = 56;
  static constexpr long long kChunk = 65536;

  MasterRule rule;
  const float* divisor;    ///< Of the gradient, which is replaced by the quotient. Or null.
  const float* found_inf;  ///< Nothing changes if it holds 1. Or null.
  int chunks;
  int chunks_end[kMostRuns];  ///< The number of chunks in each run and all before it.
  MasterRun runs[kMostRuns];
};

/// Updates every `threads`-th element of a chunk, from `thread` on. `Half` converts to and from
/// float.
template <typename Half>
void update_master_chunk(const MasterLaunch& launch, int chunk, int thread, int threads) {
  if (launch.found_inf != nullptr && *launch.found_inf == 1) return;
  int index = 0;
  while (launch.chunks_end[index] <= chunk) ++index;
  const MasterRun run = launch.runs[index];
  const long long begin =
      (chunk - (index > 0 ? launch.chunks_end[index - 1] : 0)) * MasterLaunch::kChunk;
  const long long end =
      run.count - begin < MasterLaunch::kChunk ? run.count : begin + MasterLaunch::kChunk;

  const MasterRule& rule = launch.rule;
  const bool is_adam = run.second_moment != nullptr;
  const double steps = *run.steps;
  const auto step_size =
      static_cast<float>(rule.step_size / (is_adam ? 1 - pow(rule.momentum, steps) : 1));
  const float correction = is_adam ? 1 / sqrtf(static_cast<float>(1 - pow(rule.beta2, steps))) : 1;
  const auto decay = static_cast<float>(rule.coupled_decay);
  const auto kept = static_cast<float>(rule.weight_kept);
  const auto momentum = static_cast<float>(rule.momentum);
  const auto share = static_cast<float>(rule.gradient_share);
  const auto beta2 = static_cast<float>(rule.beta2);
  const auto square_share = static_cast<float>(1 - rule.beta2);
  const auto eps = static_cast<float>(rule.eps);
  const bool nesterov = rule.nesterov != 0;
  const bool divides = launch.divisor != nullptr;
  const float divisor = divides ? *launch.divisor : 1;

  auto* const weights = static_cast<Half*>(run.weight);
  auto* const gradients = static_cast<Half*>(run.gradient);
  for (long long place = begin + thread; place < end; place += threads) {
    // All loads come before the first store, so that a GPU has them in flight together.
    const auto rounded = static_cast<float>(weights[place]);
    auto gradient = static_cast<float>(gradients[place]);
    float weight = run.master[place];
    const float first = run.first_moment != nullptr ? run.first_moment[place] : 0;
    const float second = is_adam ? run.second_moment[place] : 0;

    // A master weight counts only while it rounds to its parameter. So it starts as the parameter,
    // and follows whatever the user writes there.
    if (static_cast<float>(Half(weight)) != rounded) weight = rounded;
    if (divides) {
      gradient /= divisor;
      gradients[place] = Half(gradient);
    }
    if (decay != 0) gradient += decay * weight;
    float direction = gradient;
    if (run.first_moment != nullptr) {
      direction = momentum * first + share * gradient;
      run.first_moment[place] = direction;
    }
    if (is_adam) {
      const float squares = beta2 * second + square_share * gradient * gradient;
      run.second_moment[place] = squares;
      direction /= sqrtf(squares) * correction + eps;
    } else if (nesterov) {
      direction = momentum * direction + gradient;
    }
    weight = kept * weight - step_size * direction;
    run.master[place] = weight;
    weights[place] = Half(weight);
  }
}

}  // namespace allstep::detail
