#pragma once

#include <string>
#include <vector>

#include "runtime/loss/subgraph.h"

// Above its reductions, a loss's graph is a small expression of single numbers. Reading it gives
// the terms of this rank's loss. What they amount to is decided with the other ranks' terms.
namespace allstep::detail {

/// An edge of the graph at which the gradient is scaled for the terms under it.
struct Branch {
  std::size_t loss = 0;
  GraphEdge parent;  ///< Not valid if the branch is the whole loss.
  std::size_t operand = 0;
  GraphEdge edge;
  /// The branch adds its value to the loss times these.
  double scale = 1;
  std::vector<at::Tensor> times;
  std::vector<at::Tensor> over;
};

struct Reading {
  std::vector<LossTerm> terms;
  std::vector<Branch> branches;
  std::vector<Obstacle> obstacles;
};

/// A loss that has a weight becomes one mean with that count, unread.
Reading read_losses(std::span<const LabelledLoss> losses, const ReadOptions& options);

/// The loss as it is read, as in "NllLoss(mean of 14) + 0.5 * sum[3, 8] / 3". Waits for a device.
std::string expression_of(const at::Tensor& loss, const ReadOptions& options);

}  // namespace allstep::detail
