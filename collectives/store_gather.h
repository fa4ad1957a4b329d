#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "collectives/store.h"
#include "common/host.h"

namespace allstep::detail {

/// Only rank 0 reads keys that start with this, so a store need not take them to the other ranks.
inline constexpr std::string_view kForRankZero = "to-0/";

/// Collective. Every rank's value, in rank order. A key serves once.
std::vector<std::string> exchange_values(Store& store, int rank, int size, const std::string& key,
                                         const std::string& value);

}  // namespace allstep::detail
