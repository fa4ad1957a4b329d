# Finds the CUDA runtime, NVRTC and NCCL that LibTorch itself loads, and their headers. The torch
# wheel alone is enough; a CUDA toolkit fills in what other builds of LibTorch lack.
#
# Defines TorchCuda::headers and, with a CUDA build of LibTorch, TorchCuda::libraries and
# TorchCuda::nvrtc.

set(_cuda_roots)
if(TARGET LibTorch::cuda)
  # Asking the loader is the one sure way never to bring a second NCCL into the process.
  execute_process(COMMAND ldd "${LibTorch_LIBRARY_DIR}/libtorch_cuda.so"
                  OUTPUT_VARIABLE _cuda_loaded ERROR_QUIET)
  foreach(name cudart nccl nvrtc)
    if(_cuda_loaded MATCHES "lib${name}[^ ]* => (/[^\n]*) \\(0x")
      get_filename_component(TorchCuda_${name}_LIBRARY "${CMAKE_MATCH_1}" ABSOLUTE)
      get_filename_component(_cuda_root "${TorchCuda_${name}_LIBRARY}/../.." ABSOLUTE)
      list(APPEND _cuda_roots "${_cuda_root}")
    endif()
  endforeach()
endif()
if(ALLSTEP_PYTHON)
  execute_process(
    COMMAND "${ALLSTEP_PYTHON}" -c "import sysconfig; print(sysconfig.get_path('platlib'))"
    OUTPUT_VARIABLE _cuda_packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
foreach(packages IN ITEMS "${LibTorch_ROOT_DIR}/.." "${_cuda_packages}")
  foreach(package nvidia/cu13 nvidia/cuda_runtime nvidia/cuda_nvcc nvidia/cuda_nvrtc nvidia/nccl
          triton/backends/nvidia)
    list(APPEND _cuda_roots "${packages}/${package}")
  endforeach()
endforeach()

set(_cuda_where HINTS ${_cuda_roots} PATHS ${CUDAToolkit_ROOT} ENV CUDA_HOME /usr/local/cuda
                PATH_SUFFIXES include)
find_path(TorchCuda_INCLUDE_DIR cuda_runtime_api.h ${_cuda_where})
find_path(TorchCuda_NCCL_INCLUDE_DIR nccl.h ${_cuda_where})
find_path(TorchCuda_NVRTC_INCLUDE_DIR nvrtc.h ${_cuda_where})
# NVIDIA's runtime wheel leaves this folder to the compiler's. Triton, which torch needs, has it.
find_path(TorchCuda_CRT_INCLUDE_DIR crt/host_defines.h ${_cuda_where})

if(TorchCuda_INCLUDE_DIR AND TorchCuda_NCCL_INCLUDE_DIR)
  file(STRINGS "${TorchCuda_INCLUDE_DIR}/cuda_runtime_api.h" _cuda_line
       REGEX "^#define CUDART_VERSION +[0-9]+")
  string(REGEX REPLACE ".* ([0-9]+)0([0-9])0$" "\\1.\\2" TorchCuda_VERSION "${_cuda_line}")
  file(STRINGS "${TorchCuda_NCCL_INCLUDE_DIR}/nccl.h" _cuda_lines
       REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) [0-9]+")
  string(REGEX MATCHALL "[0-9]+" _cuda_lines "${_cuda_lines}")
  list(JOIN _cuda_lines "." TorchCuda_NCCL_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(TorchCuda
  REQUIRED_VARS TorchCuda_INCLUDE_DIR TorchCuda_NCCL_INCLUDE_DIR TorchCuda_CRT_INCLUDE_DIR
  VERSION_VAR TorchCuda_VERSION)

if(TorchCuda_FOUND AND NOT TARGET TorchCuda::headers)
  add_library(TorchCuda::headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(TorchCuda::headers INTERFACE
    "${TorchCuda_NCCL_INCLUDE_DIR}" "${TorchCuda_INCLUDE_DIR}" "${TorchCuda_CRT_INCLUDE_DIR}")
  if(TorchCuda_cudart_LIBRARY AND TorchCuda_nccl_LIBRARY AND TorchCuda_nvrtc_LIBRARY AND
     TorchCuda_NVRTC_INCLUDE_DIR)
    add_library(TorchCuda::libraries INTERFACE IMPORTED GLOBAL)
    target_link_libraries(TorchCuda::libraries INTERFACE
      TorchCuda::headers "${TorchCuda_nccl_LIBRARY}" "${TorchCuda_cudart_LIBRARY}")
    add_library(TorchCuda::nvrtc INTERFACE IMPORTED GLOBAL)
    target_include_directories(TorchCuda::nvrtc INTERFACE "${TorchCuda_NVRTC_INCLUDE_DIR}")
    target_link_libraries(TorchCuda::nvrtc INTERFACE "${TorchCuda_nvrtc_LIBRARY}")
  elseif(TARGET LibTorch::cuda)
    message(WARNING "This LibTorch lacks a shared NCCL, NVRTC or CUDA runtime, or nvrtc.h, "
                    "so allstep cannot use GPUs.")
  endif()
endif()
