#include <allstep/error.h>
#include <gtest/gtest.h>

#include "runtime/bootstrap/cuda/master_kernel_compiler.h"

namespace allstep::detail {
namespace {

TEST(MasterKernels, CompileForEachGenerationOfGpus) {
  for (const int capability : {75, 80, 89, 90}) {
    const std::string binary = compile_master_kernels(capability);
    EXPECT_NE(binary.find(kHalfMasterKernel), std::string::npos);
    EXPECT_NE(binary.find(kBFloat16MasterKernel), std::string::npos);
  }
}

TEST(MasterKernels, AGpuThatNvrtcDoesNotKnowGetsAnEarlierOfItsMajorVersionOrAnError) {
  EXPECT_EQ(compile_master_kernels(99), compile_master_kernels(90));
  EXPECT_THROW(compile_master_kernels(990), Error);
}

}  // namespace
}  // namespace allstep::detail
