#pragma once

#include <vector>

#include "runtime/reducer/block.h"
#include "runtime/reducer/parameters.h"

namespace allstep::detail {

/// The weights of a sharded model, in a block that is laid out like the gradients, so that the
/// ranks can share their updated parts in place.
///
/// A parameter moves in for good if that leaves nobody behind with its old address. Any other has
/// this rank's slice copied in before each update, and is copied out after it.
class WeightBlock {
 public:
  /// Collective.
  WeightBlock(Comm& group, std::shared_ptr<const Layout> layout, const Call& call);

  const Block& block() const { return block_; }

  /// Moves in the parameters that can move, and returns the indices of the others.
  std::vector<int> move_in(const Parameters& parameters);
  void copy_in(const Parameters& parameters, const std::vector<int>& indices) const;
  /// Those of `indices` that live in the block need no copy, and get none.
  void copy_out(const Parameters& parameters, const std::vector<int>& indices) const;

 private:
  bool holds(const at::Tensor& parameter, int index) const;
  bool can_move(const at::Tensor& parameter);
  void move(const at::Tensor& parameter, int index);
  void move_out(const at::Tensor& parameter);

  Comm& group_;
  Block block_;
  /// By parameter: the storage that it was given, which the user may have taken from `.data`.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  bool graphs_seen_ = false;
};

/// Moves a storage, and so all tensors on it, out of the block that it points into.
void give_own_memory(c10::StorageImpl& storage);

}  // namespace allstep::detail
