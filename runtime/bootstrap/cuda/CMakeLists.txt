if(NOT TARGET allstep_nccl_vendor)
  return()
endif()

set(master_kernel "${PROJECT_SOURCE_DIR}/runtime/kernels/master_kernel.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${master_kernel}")
file(READ "${master_kernel}" master_kernel_source)
configure_file(master_kernel_source.h.in master_kernel_source.h @ONLY)
add_library(allstep_nvrtc STATIC master_kernel_compiler.cpp)
target_include_directories(allstep_nvrtc PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(allstep_nvrtc PRIVATE allstep_common TorchCuda::nvrtc)

allstep_plugin(cuda master_launch.cpp plugin.cpp)
target_include_directories(allstep_cuda PRIVATE ../../include)
target_link_libraries(allstep_cuda PRIVATE allstep_nccl_vendor allstep_nvrtc LibTorch::cuda)
# Loading libtorch_cuda is what registers its kernels, though no symbol of it is used here.
target_link_options(allstep_cuda PRIVATE LINKER:--no-as-needed)
