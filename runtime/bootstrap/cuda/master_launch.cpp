// allstep::master_update_ on GPUs.

#include <allstep/error.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>
#include <torch/library.h>

#include <array>
#include <map>
#include <mutex>

#include "common/text.h"
#include "runtime/bootstrap/cuda/master_kernel_compiler.h"
#include "runtime/kernels/master_update.h"

namespace allstep::detail {
namespace {

constexpr unsigned kThreadsPerBlock = 512;

/// A function of the driver, which is not linked because it may be absent.
template <typename Signature>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name) {
    constexpr unsigned kAsOfCuda12 = 12000;
    C10_CUDA_CHECK(
        cudaGetDriverEntryPointByVersion(name, &address_, kAsOfCuda12, cudaEnableDefault, nullptr));
    if (address_ == nullptr) throw Error(concat("the NVIDIA driver lacks ", name));
  }

  template <typename... Arguments>
  void operator()(Arguments... arguments) const {
    const CUresult result = reinterpret_cast<Signature*>(address_)(arguments...);
    if (result == CUDA_SUCCESS) return;
    throw Error(concat(name_, " failed for the kernel for master weights, with CUDA error ",
                       static_cast<int>(result)));
  }

 private:
  const char* name_;
  void* address_ = nullptr;
};

/// Both kernels on the current GPU. Like LibTorch's own, they stay loaded until the process ends.
struct MasterKernels {
  explicit MasterKernels(int device) {
    int major = 0;
    int minor = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
    binary = compile_master_kernels(10 * major + minor);
    CUmodule module = nullptr;
    DriverFunction<decltype(cuModuleLoadData)>("cuModuleLoadData")(&module, binary.data());
    const DriverFunction<decltype(cuModuleGetFunction)> find("cuModuleGetFunction");
    find(&for_half, module, kHalfMasterKernel);
    find(&for_bfloat16, module, kBFloat16MasterKernel);
  }

  std::string binary;
  CUfunction for_half = nullptr;
  CUfunction for_bfloat16 = nullptr;
  DriverFunction<decltype(cuLaunchKernel)> launch{"cuLaunchKernel"};
};

const MasterKernels& kernels_on(int device) {
  static std::mutex mutex;
  static std::map<int, MasterKernels> loaded;
  const std::lock_guard lock(mutex);
  return loaded.try_emplace(device, device).first->second;
}

void launch_on_gpu(const at::Tensor& like, const MasterLaunch& launch) {
  if (launch.chunks == 0) return;
  const c10::cuda::CUDAGuard guard(like.device());
  // The driver needs a current context, which a new thread lacks even on GPU 0.
  C10_CUDA_CHECK(cudaSetDevice(like.get_device()));
  const MasterKernels& kernels = kernels_on(like.get_device());
  std::array<void*, 1> arguments{const_cast<MasterLaunch*>(&launch)};
  kernels.launch(like.scalar_type() == at::kHalf ? kernels.for_half : kernels.for_bfloat16,
                 launch.chunks, 1, 1, kThreadsPerBlock, 1, 1, /*shared bytes*/ 0,
                 c10::cuda::getCurrentCUDAStream().stream(), arguments.data(), nullptr);
}

TORCH_LIBRARY_IMPL(allstep, CUDA, library) {
  library.impl("master_update_", &master_update_by<launch_on_gpu>);
}

}  // namespace
}  // namespace allstep::detail
