#pragma once

#include <string>
#include <utility>
#include <vector>

#include "collectives/store.h"
#include "runtime/comm/connection.h"

namespace allstep::detail {

/// What liballstep_cuda.so offers, or the library that ALLSTEP_DEVICE_PLUGIN names in its place.
/// Loading it gives LibTorch the device.
class DevicePlugin {
 public:
  /// Versions and devices, as keys and values.
  virtual std::vector<std::pair<std::string, std::string>> describe() const = 0;

  /// The GPU of a local rank. Throws if there is none.
  virtual c10::Device device_for(int local_rank) const = 0;

  virtual std::string pci_address(c10::Device device) const = 0;

  /// Collective. Makes `connection.device` the calling thread's, and fills in the ordering and the
  /// communicator for tensors.
  virtual void connect(Connection& connection, Store& store, int rank, int size,
                       Seconds timeout) const = 0;

 protected:
  ~DevicePlugin() = default;
};

}  // namespace allstep::detail

extern "C" allstep::detail::DevicePlugin* allstep_device_plugin();
