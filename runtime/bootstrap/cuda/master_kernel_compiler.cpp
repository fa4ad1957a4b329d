#include "runtime/bootstrap/cuda/master_kernel_compiler.h"

#include <allstep/error.h>
#include <nvrtc.h>

#include <array>
#include <memory>
#include <vector>

#include "common/text.h"
#include "master_kernel_source.h"

namespace allstep::detail {
namespace {

// NVRTC has no cuda_fp16.h of its own, so the two types are spelt out.
constexpr const char* kEntryPoints = R"(
#include "master_kernel.h"
using namespace allstep::detail;

struct Half {
  unsigned short bits;
  explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  unsigned short bits;
  explicit BFloat16(float value) {
    const unsigned all = __float_as_uint(value);
    bits = value != value ? 0x7FC0 : (all + 0x7FFF + ((all >> 16) & 1)) >> 16;
  }
  explicit operator float() const { return __uint_as_float(static_cast<unsigned>(bits) << 16); }
};

extern "C" __global__ void update_half_masters(const __grid_constant__ MasterLaunch launch) {
  update_master_chunk<Half>(launch, blockIdx.x, threadIdx.x, blockDim.x);
}
extern "C" __global__ void update_bfloat16_masters(const __grid_constant__ MasterLaunch launch) {
  update_master_chunk<BFloat16>(launch, blockIdx.x, threadIdx.x, blockDim.x);
}
)";

[[noreturn]] void refuse_to_compile(const std::string& cause) {
  throw Error("NVRTC cannot compile the kernel for master weights: " + cause);
}

void check_nvrtc(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) refuse_to_compile(nvrtcGetErrorString(result));
}

/// A binary also runs on the later GPUs of its major version, which NVRTC may not know.
int architecture_for(int capability) {
  int count = 0;
  check_nvrtc(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check_nvrtc(nvrtcGetSupportedArchs(known.data()));
  std::erase_if(known, [&](int each) { return each > capability || each / 10 != capability / 10; });
  if (known.empty()) refuse_to_compile(concat("it does not know compute capability ", capability));
  return known.back();
}

}  // namespace

std::string compile_master_kernels(int capability) {
  const char* const header = "master_kernel.h";
  nvrtcProgram program = nullptr;
  check_nvrtc(nvrtcCreateProgram(&program, kEntryPoints, "master_kernels.cu", 1,
                                 &kMasterKernelSource, &header));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program,
                                                                            nvrtcDestroyProgram);
  const std::string target = concat("--gpu-architecture=sm_", architecture_for(capability));
  const std::array options{target.c_str(), "--std=c++17", "--device-as-default-execution-space"};
  std::size_t bytes = 0;
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    check_nvrtc(nvrtcGetProgramLogSize(program, &bytes));
    std::string log(bytes, '\0');
    check_nvrtc(nvrtcGetProgramLog(program, log.data()));
    refuse_to_compile(log);
  }
  check_nvrtc(nvrtcGetCUBINSize(program, &bytes));
  std::string binary(bytes, '\0');
  check_nvrtc(nvrtcGetCUBIN(program, binary.data()));
  return binary;
}

}  // namespace allstep::detail
