#pragma once

#include "collectives/mpi/library.h"
#include "collectives/mpi/plugin.h"

namespace allstep::detail::mpi {

/// Collective. `store` serves the monitor's set-up.
std::unique_ptr<Communicator> connect(Library& library, std::unique_ptr<Channel> channel,
                                      Store& store, const MpiOptions& options);

}  // namespace allstep::detail::mpi
