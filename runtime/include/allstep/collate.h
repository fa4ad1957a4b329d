#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace allstep {

struct PaddedBatch {
  at::Tensor data;     ///< [batch, longest, ...]
  at::Tensor lengths;  ///< int64 on the CPU, as pack_padded_sequence() wants them.
};

/// Stacks sequences that differ in their first dimension. There must be at least one.
PaddedBatch pad_collate(const std::vector<at::Tensor>& sequences, double padding = 0);

}  // namespace allstep
