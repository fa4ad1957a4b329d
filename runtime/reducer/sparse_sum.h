#pragma once

#include <allstep/group.h>

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/reducer/layout.h"

// Sums of sparse tensors in torch's COO layout, whose cost follows their entries and not their
// size.
namespace allstep::detail {

/// What one rank adds to the sum of a sparse gradient, and what all ranks know of the others'.
struct SparsePart {
  at::Tensor own;  ///< Undefined if this rank has no entries.
  const Shape* shape = nullptr;
  std::int64_t sparse_dims = 0;
  std::span<const std::int64_t> entries;  ///< Of each rank.
};

/// The coalesced sum of tensors with the same sparse dimensions. It waits for the device.
at::Tensor sum_sparse(const std::vector<at::Tensor>& tensors);

/// Collective. The sum of each part over the ranks, with the same bits on all. NCCL has no sparse
/// all-reduce, so the entries of all parts are gathered in one call, and each rank sums them.
std::vector<at::Tensor> all_reduce_sparse(const Group& group, const std::vector<SparsePart>& parts,
                                          const Call& call);

}  // namespace allstep::detail
