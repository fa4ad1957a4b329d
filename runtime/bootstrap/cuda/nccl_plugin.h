#pragma once

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>
#include <string>
#include <utility>

#include "collectives/nccl/communicator.h"
#include "runtime/bootstrap/device_plugin.h"

namespace allstep::detail {

/// Tensor work is queued on LibTorch's current stream, which differs from thread to thread.
class DeviceStreamSync : public StreamSync {
 public:
  bool asynchronous() const override { return true; }
  void join(Work& work) const override { work.order_before(current_stream()); }
};

/// A device of LibTorch whose tensors travel through the NCCL backend.
class NcclPlugin : public DevicePlugin {
 public:
  NcclPlugin(std::shared_ptr<nccl::Api> api, c10::DeviceType type)
      : api_(std::move(api)), type_(type) {}

  c10::Device device_for(int local_rank) const override {
    const int index = nccl::Gpu::for_local_rank(api_, local_rank).index();
    return {type_, static_cast<c10::DeviceIndex>(index)};
  }

  std::string pci_address(c10::Device device) const override {
    return nccl::Gpu(api_, device.index()).pci_address();
  }

  void connect(Connection& connection, Store& store, int rank, int size,
               Seconds timeout) const override {
    at::globalContext().lazyInitDevice(type_);
    c10::impl::VirtualGuardImpl(type_).setDevice(connection.device);
    const nccl::Gpu gpu(api_, connection.device.index());
    const auto device = nccl::connect(gpu, store, rank, size, timeout);
    connection.host = nccl::fail_together(connection.host, device);
    connection.tensors = device;
    connection.stream_sync = stream_sync(connection.device);
  }

 protected:
  ~NcclPlugin() = default;

  const std::shared_ptr<nccl::Api>& api() const { return api_; }

 private:
  virtual std::shared_ptr<const StreamSync> stream_sync(c10::Device device) const = 0;

  std::shared_ptr<nccl::Api> api_;
  c10::DeviceType type_;
};

}  // namespace allstep::detail
