#pragma once

#include <string>

#include "common/socket.h"

// Ranks that mpirun or srun start on one host share no secret, only a name ("@name") that any user
// could work out and take first. So the server appends a random token to that name, and its clients
// find it in the kernel's list of sockets. Both ends accept only their own user.
namespace allstep::detail::net {

/// The name to listen on. It is `name` itself only where /proc has no such list.
std::string unguessable_name(const std::string& name);

/// One try at each server of that name but `except`. The result is not open() if none is this
/// user's.
Socket connect_by_stem(const std::string& name, Seconds limit, const std::string& except = "");

}  // namespace allstep::detail::net
