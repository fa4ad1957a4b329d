#include <ATen/Context.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include "collectives/nccl/communicator.h"
#include "common/text.h"
#include "runtime/bootstrap/device_plugin.h"

namespace allstep::detail {
namespace {

/// Tensor work is queued on LibTorch's current stream, which differs from thread to thread.
class CudaOrdering final : public Ordering {
 public:
  explicit CudaOrdering(c10::DeviceIndex device) : device_(device) {}

  bool asynchronous() const override { return true; }
  Stream current_stream() const override {
    return c10::cuda::getCurrentCUDAStream(device_).stream();
  }
  void join(Work& work) const override { work.order_before(current_stream()); }

 private:
  c10::DeviceIndex device_;
};

class Plugin final : public CudaPlugin {
 public:
  std::vector<std::pair<std::string, std::string>> describe() const override {
    int runtime = 0;
    int driver = 0;
    cudaRuntimeGetVersion(&runtime);
    cudaDriverGetVersion(&driver);
    const auto dotted = [](int code) { return concat(code / 1000, '.', code % 1000 / 10); };
    std::vector<std::pair<std::string, std::string>> facts{
        {"NCCL", nccl::Gpu(api_, 0).nccl_version()},
        {"CUDA runtime", dotted(runtime != 0 ? runtime : CUDART_VERSION)},
        {"CUDA driver", driver != 0 ? dotted(driver) : "none"}};
    int count = 0;
    if (api_->get_device_count(&count) != cudaSuccess) return facts;
    for (int index = 0; index < count; ++index) {
      const nccl::Gpu gpu(api_, index);
      cudaDeviceProp properties{};
      gpu.check(cudaGetDeviceProperties(&properties, index), "describe a GPU");
      facts.emplace_back(concat("GPU ", index),
                         concat(properties.name, ", ", properties.totalGlobalMem >> 20, " MiB, at ",
                                gpu.pci_address()));
    }
    return facts;
  }

  c10::Device device_for(int local_rank) const override {
    const int index = nccl::Gpu::for_local_rank(api_, local_rank).index();
    if (!at::hasCUDA()) {
      throw Error(
          "LibTorch was first used while its CUDA half was not loaded; unset ALLSTEP_DEVICE and "
          "ALLSTEP_BACKEND, or make the Group before any other call to LibTorch");
    }
    return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
  }

  std::string pci_address(c10::Device device) const override {
    return nccl::Gpu(api_, device.index()).pci_address();
  }

  void connect(Connection& connection, Store& store, int rank, int size,
               Seconds timeout) const override {
    const c10::DeviceIndex index = connection.device.index();
    at::globalContext().lazyInitDevice(c10::kCUDA);
    c10::cuda::set_device(index);
    const nccl::Gpu gpu(api_, index);
    const auto device = nccl::connect(gpu, store, rank, size, timeout);
    connection.host = connection.host ? nccl::fail_together(connection.host, device)
                                      : nccl::stage_through(device, gpu);
    connection.tensors = device;
    connection.ordering = std::make_shared<CudaOrdering>(index);
  }

 private:
  std::shared_ptr<nccl::Api> api_ = nccl::vendor_api();
};

}  // namespace
}  // namespace allstep::detail

allstep::detail::CudaPlugin* allstep_cuda_plugin() {
  static allstep::detail::Plugin plugin;
  return &plugin;
}
