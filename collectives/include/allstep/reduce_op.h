#pragma once

#include <cstdint>

namespace allstep {

enum class ReduceOp : std::uint8_t { Sum, Min, Max };

}  // namespace allstep
