#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "collectives/store.h"

namespace allstep::detail {

/// Only rank 0 reads keys that start with this, so a store need not take them to the other ranks.
inline constexpr std::string_view kForRankZero = "to-0/";

/// Collective. Every rank's value, in rank order. A key serves once.
std::vector<std::string> exchange_values(Store& store, int rank, int size, const std::string& key,
                                         const std::string& value);

/// Equal in two processes if they run on one kernel.
std::string machine_identity();

/// Equal in two processes if they also share a host name and a network namespace, and so reach
/// each other over loopback and Unix sockets.
std::string host_identity();

std::string host_name();

/// 128 random bits in hexadecimal.
std::string random_token();

}  // namespace allstep::detail
