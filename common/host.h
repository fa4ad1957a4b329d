#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

namespace allstep::detail {

/// An environment variable of this process that is set and not empty.
std::optional<std::string> environment_variable(const std::string& name);

/// The same for any set of variables.
using VariableLookup = std::function<std::optional<std::string>(const std::string&)>;

std::string host_name();

/// Equal in two processes if they run on one kernel.
std::string machine_identity();

/// Equal in two processes if they also share a host name and a network namespace, and so reach
/// each other over loopback and Unix sockets.
std::string host_identity();

/// Up to 256, fit for secrets.
std::string random_bytes(std::size_t count);

/// 128 such bits in hexadecimal.
std::string random_token();

}  // namespace allstep::detail
