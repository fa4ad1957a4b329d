if(ALLSTEP_WITH_CUDA)
  find_package(TorchCuda QUIET)
endif()
if(NOT ALLSTEP_WITH_CUDA OR NOT TorchCuda_FOUND)
  message(STATUS "allstep: without CUDA and NCCL, so jobs run on CPUs only")
  return()
endif()
if(TorchCuda_NCCL_VERSION VERSION_LESS 2.28)
  message(FATAL_ERROR "allstep needs NCCL 2.28 or later, but ${TorchCuda_NCCL_INCLUDE_DIR} has "
          "${TorchCuda_NCCL_VERSION}. Upgrade it, or build for CPUs with -DALLSTEP_WITH_CUDA=OFF.")
endif()
message(STATUS "allstep: CUDA ${TorchCuda_VERSION} in ${TorchCuda_INCLUDE_DIR}")
message(STATUS "allstep: NCCL ${TorchCuda_NCCL_VERSION} in ${TorchCuda_NCCL_INCLUDE_DIR}")

# The backend reaches the two libraries only through Api, so it needs just their headers.
add_library(allstep_nccl STATIC communicator.cpp gpu.cpp host.cpp last_resort.cpp
            registered_memory.cpp session.cpp watchdog.cpp)
target_link_libraries(allstep_nccl PUBLIC allstep::collectives allstep_common TorchCuda::headers)
# nccl.h includes these headers without using them, and they need others that the wheels lack.
target_compile_definitions(allstep_nccl PUBLIC __CUDA_FP16_H__ __CUDA_BF16_H__ __CUDA_FP8_H__)

if(TARGET TorchCuda::libraries)
  add_library(allstep_nccl_vendor STATIC vendor_api.cpp)
  target_link_libraries(allstep_nccl_vendor PUBLIC allstep_nccl TorchCuda::libraries)
endif()
