#pragma once

#include <span>

#include "collectives/communicator.h"

namespace allstep::detail {

/// Reduces `count` elements of the sources, in their order, into every target. A target may be one
/// of the sources. Half types are summed in float32 and rounded once; min and max keep NaN.
void reduce(DataType type, ReduceOp op, std::span<const std::byte* const> sources,
            std::span<std::byte* const> targets, std::size_t count);

}  // namespace allstep::detail
