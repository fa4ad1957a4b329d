#pragma once

#include "runtime/loss/reading.h"

// Gives each term of a loss its share in the global loss: in backward, and in the loss's value.
namespace allstep::detail {

/// What a term's gradient and value are multiplied by.
struct Share {
  double on_host = 0;
  at::Tensor on_device;  ///< A further factor, or undefined.
  /// For a share of 0: whether to give gradients of zero, as one process would, in place of none.
  bool keeps_gradients = false;

  bool is_zero() const { return on_host == 0; }
  bool equals(const Share& other) const;
};

/// A share for each of the reading's branches, from one for each term. None if the terms of a
/// branch differ.
std::optional<std::vector<Share>> shares_of_branches(const Reading& reading,
                                                     std::span<const Share> of_terms);

/// While it lives, backward from the losses with seeds() scales each branch by its share.
class ScaledBranches {
 public:
  ScaledBranches(std::size_t losses, const Reading& reading, std::span<const Share> shares);
  ScaledBranches(const ScaledBranches&) = delete;
  ScaledBranches& operator=(const ScaledBranches&) = delete;
  ~ScaledBranches();

  const std::vector<Share>& seeds() const { return seeds_; }

 private:
  std::vector<Share> seeds_;
  std::vector<std::pair<GraphEdge, std::uintptr_t>> hooks_;
};

/// A sum of losses times shares, which never waits for a device.
struct LossSum {
  double on_host = 0;
  at::Tensor on_device;  ///< In float64, or undefined.
  /// False if terms with different shares were added up, and their graph has not kept their values.
  bool is_known = true;

  void add(const at::Tensor& value, const Share& share);
  /// Call it before backward frees the graph.
  void add(std::span<const LabelledLoss> losses, const Reading& reading,
           std::span<const Share> shares);
};

/// What a branch adds to its loss. Undefined if the graph has not kept enough.
at::Tensor value_in_loss(const Branch& branch);

}  // namespace allstep::detail
