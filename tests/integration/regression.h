#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <allstep/optimizers.h>

#include <array>
#include <functional>

// A small float64 job with uneven and empty shares, and what one process makes of it.
namespace allstep::test {

class Regression {
 public:
  /// One sample reaches rank 0 alone.
  static constexpr std::array<std::int64_t, 8> kBatchSizes{13, 7, 1, 20, 2, 11, 16, 9};
  static constexpr SGDOptions kSgd{.lr = 0.05, .momentum = 0.9};
  /// Each layer gets a bucket of its own.
  static constexpr ReplicaOptions kReplica{.bucket_mb = 0.01};

  /// Ranks start from different weights, of which rank 0's must prevail.
  explicit Regression(at::Device device = at::kCPU, int rank = 0) : device_(device) {
    for (std::size_t layer = 0; layer + 1 < kWidths.size(); ++layer) {
      const at::Tensor weight = noise(kWidths[layer], kWidths[layer + 1], layer + 10 * rank);
      weights_.push_back((weight / std::sqrt(kWidths[layer])).requires_grad_());
    }
  }

  detail::Model model() const {
    detail::Model model;
    for (const at::Tensor& weight : weights_) {
      model.parameters.emplace_back(std::to_string(model.parameters.size()), weight);
    }
    return model;
  }

  /// The first layer's, whose gradient comes last.
  const at::Tensor& first_weight() const { return weights_.front(); }

  at::Tensor flat_weights() const {
    std::vector<at::Tensor> parts;
    parts.reserve(weights_.size());
    for (const at::Tensor& weight : weights_) parts.push_back(weight.detach().flatten());
    return at::cat(parts).cpu();
  }

  /// This rank's part of a step, up to the optimizer's.
  void backward(Replica& replica, std::size_t step) const {
    const int rank = replica.group().rank();
    const int ranks = replica.group().size();
    const std::int64_t samples = (kBatchSizes.at(step) - rank + ranks - 1) / ranks;
    samples == 0 ? replica.skip() : replica.backward(loss(step, rank, ranks), samples);
  }

  /// The weights after all steps, in one process on the CPU, with no allstep code.
  static at::Tensor reference() {
    const Regression job;
    std::vector<at::Tensor> velocities(job.weights_.size());
    for (std::size_t step = 0; step < kBatchSizes.size(); ++step) {
      job.loss(step, 0, 1).backward();
      const at::NoGradGuard no_grad;
      for (std::size_t layer = 0; layer < velocities.size(); ++layer) {
        const at::Tensor gradient = std::exchange(job.weights_[layer].mutable_grad(), {});
        velocities[layer] = step == 0 ? gradient : velocities[layer] * kSgd.momentum + gradient;
        job.weights_[layer].sub_(velocities[layer], kSgd.lr);
      }
    }
    return job.flat_weights();
  }

 private:
  static constexpr std::array<std::int64_t, 5> kWidths{31, 150, 151, 149, 9};

  /// The same in every thread and process, whatever the state of the random generators.
  at::Tensor noise(std::int64_t rows, std::int64_t columns, std::size_t salt) const {
    const at::Tensor places = at::arange(rows * columns, at::kDouble) + 0.37 * double(salt + 1);
    return (places * places).sin().view({rows, columns}).to(device_);
  }

  at::Tensor loss(std::size_t step, int rank, int ranks) const {
    const auto share = [&](std::int64_t width, std::size_t salt) {
      return noise(kBatchSizes.at(step), width, salt + step).slice(0, rank, std::nullopt, ranks);
    };
    at::Tensor values = share(kWidths.front(), 100);
    for (const at::Tensor& weight : weights_) values = values.mm(weight).tanh();
    return (values - share(kWidths.back(), 200)).square().mean();
  }

  at::Device device_;
  std::vector<at::Tensor> weights_;
};

}  // namespace allstep::test
