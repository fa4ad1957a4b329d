if(NOT TARGET allstep_nccl_vendor)
  return()
endif()

allstep_plugin(cuda plugin.cpp)
target_include_directories(allstep_cuda PRIVATE ../../include)
target_link_libraries(allstep_cuda PRIVATE allstep_nccl_vendor LibTorch::cuda)
# Loading libtorch_cuda is what registers its kernels, though no symbol of it is used here.
target_link_options(allstep_cuda PRIVATE LINKER:--no-as-needed)
