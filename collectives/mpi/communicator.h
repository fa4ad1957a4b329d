#pragma once

#include <allstep/detail/mpi.h>

#include "mpi/library.h"

namespace allstep::detail::mpi {

/// Collective. `store` serves the monitor's set-up.
std::unique_ptr<Communicator> connect(Library& library, std::unique_ptr<Channel> channel,
                                      Store& store, const MpiOptions& options);

}  // namespace allstep::detail::mpi
