#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

#include "common/text.h"
#include "runtime/bootstrap/cuda/nccl_plugin.h"

namespace allstep::detail {
namespace {

class CudaOrdering final : public DeviceStreamSync {
 public:
  explicit CudaOrdering(c10::DeviceIndex device) : device_(device) {}

  Stream current_stream() const override {
    return c10::cuda::getCurrentCUDAStream(device_).stream();
  }
  bool capturing() const override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const auto stream = static_cast<cudaStream_t>(current_stream());
    // It fails for the default stream beside a capture, which work on that stream would spoil.
    if (cudaStreamIsCapturing(stream, &status) == cudaSuccess) {
      return status != cudaStreamCaptureStatusNone;
    }
    return cudaGetLastError() == cudaErrorStreamCaptureImplicit;
  }
  // What a capture allocates lies in a private pool for as long as the graph lives.
  bool has_graphs() const override {
    if (c10::cuda::CUDACachingAllocator::name() != "native") return true;
    at::globalContext().lazyInitDevice(c10::kCUDA);
    return std::ranges::any_of(c10::cuda::CUDACachingAllocator::snapshot().segments,
                               [](const auto& segment) {
                                 return segment.owner_private_pool_id != c10::MempoolId_t{0, 0};
                               });
  }

 private:
  c10::DeviceIndex device_;
};

class Plugin final : public NcclPlugin {
 public:
  Plugin() : NcclPlugin(nccl::vendor_api(), c10::kCUDA) {}

  std::vector<std::pair<std::string, std::string>> describe() const override {
    int runtime = 0;
    int driver = 0;
    cudaRuntimeGetVersion(&runtime);
    cudaDriverGetVersion(&driver);
    const auto dotted = [](int code) { return concat(code / 1000, '.', code % 1000 / 10); };
    std::vector<std::pair<std::string, std::string>> facts{
        {"NCCL", nccl::Gpu(api(), 0).nccl_version()},
        {"CUDA runtime", dotted(runtime != 0 ? runtime : CUDART_VERSION)},
        {"CUDA driver", driver != 0 ? dotted(driver) : "none"}};
    int count = 0;
    if (api()->get_device_count(&count) != cudaSuccess) return facts;
    for (int index = 0; index < count; ++index) {
      const nccl::Gpu gpu(api(), index);
      cudaDeviceProp properties{};
      gpu.check(cudaGetDeviceProperties(&properties, index), "describe a GPU");
      facts.emplace_back(concat("GPU ", index),
                         concat(properties.name, ", ", properties.totalGlobalMem >> 20, " MiB, at ",
                                gpu.pci_address()));
    }
    return facts;
  }

  c10::Device device_for(int local_rank) const override {
    const c10::Device device = NcclPlugin::device_for(local_rank);
    if (!at::hasCUDA()) {
      throw Error(
          "LibTorch was first used while its CUDA half was not loaded; unset ALLSTEP_DEVICE and "
          "ALLSTEP_BACKEND, or make the Group before any other call to LibTorch");
    }
    return device;
  }

 private:
  std::shared_ptr<const StreamSync> stream_sync(c10::Device device) const override {
    return std::make_shared<CudaOrdering>(device.index());
  }
};

}  // namespace
}  // namespace allstep::detail

allstep::detail::DevicePlugin* allstep_device_plugin() {
  static allstep::detail::Plugin plugin;
  return &plugin;
}
