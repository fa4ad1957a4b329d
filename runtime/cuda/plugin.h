#pragma once

#include <allstep/detail/store.h>

#include <string>
#include <utility>
#include <vector>

#include "connection.h"

namespace allstep::detail {

/// The NCCL side of a Connection.
struct GpuConnection {
  std::shared_ptr<Communicator> tensors;
  std::shared_ptr<Communicator> staged;  ///< Takes host memory through `tensors`.
  std::shared_ptr<const Ordering> ordering;
};

/// What liballstep_cuda.so offers. Loading it loads LibTorch's CUDA half.
class CudaPlugin {
 public:
  /// Versions and devices, as keys and values.
  virtual std::vector<std::pair<std::string, std::string>> describe() const = 0;

  /// Makes this local rank's GPU the calling thread's, and returns it. Throws if there is none.
  virtual c10::Device select_device(int local_rank) = 0;

  virtual std::string pci_address(c10::Device device) const = 0;

  /// Collective.
  virtual GpuConnection connect(Store& store, int rank, int size, c10::Device device,
                                Seconds timeout) = 0;

 protected:
  ~CudaPlugin() = default;
};

}  // namespace allstep::detail

extern "C" allstep::detail::CudaPlugin* allstep_cuda_plugin();
