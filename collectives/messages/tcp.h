#pragma once

#include "collectives/messages/communicator.h"
#include "collectives/store.h"

namespace allstep::detail::messages {

/// Collective. A channel for the host values of GPU ranks on several hosts, which must not wait for
/// their devices and may lack MPI. It copies every message, so it is not meant for gradients.
std::unique_ptr<Communicator> connect_tcp(Store& store, int rank, int size, Options options);

}  // namespace allstep::detail::messages
