#pragma once

#include "collectives/communicator.h"
#include "collectives/nccl/gpu.h"
#include "collectives/store.h"

namespace allstep::detail::nccl {

/// Collectives on GPU memory, queued on the GPU's LaunchQueue. Starting one and ordering a stream
/// after it never wait for the GPU, so a failure may come to light only in a later call.
class DeviceCommunicator : public Communicator {
 public:
  using Communicator::Communicator;

  bool is_on_device() const override { return true; }
};

/// Collective.
std::shared_ptr<DeviceCommunicator> connect(const Gpu& gpu, Store& store, int rank, int size,
                                            Seconds timeout);

/// `host`, but failing once `device` has. Aborted kernels leave garbage that the GPU computes on
/// with, and the ranks must not go on to agree on a checkpoint of it.
std::shared_ptr<Communicator> fail_together(std::shared_ptr<Communicator> host,
                                            std::shared_ptr<DeviceCommunicator> device);

}  // namespace allstep::detail::nccl
