#pragma once

#include "collectives/communicator.h"
#include "collectives/store.h"

namespace allstep::detail {

struct ShmOptions {
  Seconds timeout{600};
  /// Ordinary memory passes through two staging areas of this size per rank.
  std::size_t staging_bytes = std::size_t{256} << 10;
  /// Whether each rank has a core to spare for its progress thread. Without one, a collective runs
  /// in the thread that waits for it, unless that takes long to happen.
  bool spare_core = false;
};

/// Collective. Connects ranks that share a kernel and a network namespace. A group of one sets
/// no key in the store.
std::unique_ptr<Communicator> connect_shm(Store& store, int rank, int size,
                                          const ShmOptions& options = {});

}  // namespace allstep::detail
