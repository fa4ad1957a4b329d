# Finds LibTorch without the CUDA toolkit that find_package(Torch) demands for CUDA wheels.
#
# Looks in LibTorch_ROOT (variable or environment), then in the torch package of ALLSTEP_PYTHON,
# then along CMAKE_PREFIX_PATH. Defines LibTorch::cpu, and LibTorch::cuda if it is a CUDA build.

if(NOT LibTorch_ROOT AND NOT DEFINED ENV{LibTorch_ROOT} AND ALLSTEP_PYTHON)
  # find_spec locates the package without the seconds that importing it takes.
  execute_process(
    COMMAND "${ALLSTEP_PYTHON}" -c
            "import importlib.util as u, os; print(os.path.realpath(u.find_spec('torch').submodule_search_locations[0]))"
    OUTPUT_VARIABLE _libtorch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${_libtorch_package} ${LibTorch_FALLBACK}
             PATH_SUFFIXES lib)
if(LibTorch_CPU_LIBRARY)
  get_filename_component(LibTorch_LIBRARY_DIR "${LibTorch_CPU_LIBRARY}" DIRECTORY)
  get_filename_component(LibTorch_ROOT_DIR "${LibTorch_LIBRARY_DIR}" DIRECTORY)
  find_path(LibTorch_INCLUDE_DIR ATen/ATen.h PATHS "${LibTorch_ROOT_DIR}/include" NO_DEFAULT_PATH)
  find_file(_libtorch_version_header version.h NO_DEFAULT_PATH NO_CACHE
            PATHS "${LibTorch_INCLUDE_DIR}/torch/headeronly"
                  "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include/torch")
endif()
if(_libtorch_version_header)
  file(STRINGS "${_libtorch_version_header}" _libtorch_parts
       REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) [0-9]+")
  string(REGEX MATCHALL "[0-9]+" _libtorch_parts "${_libtorch_parts}")
  list(JOIN _libtorch_parts "." LibTorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Install the torch wheel (scripts/setup.sh does), or set LibTorch_ROOT.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu SHARED IMPORTED GLOBAL)
  set_target_properties(LibTorch::cpu PROPERTIES
    IMPORTED_LOCATION "${LibTorch_CPU_LIBRARY}"
    INTERFACE_INCLUDE_DIRECTORIES
      "${LibTorch_INCLUDE_DIR};${LibTorch_INCLUDE_DIR}/torch/csrc/api/include"
    INTERFACE_LINK_LIBRARIES "${LibTorch_LIBRARY_DIR}/libc10.so")
  if(EXISTS "${LibTorch_LIBRARY_DIR}/libtorch_cuda.so")
    add_library(LibTorch::cuda SHARED IMPORTED GLOBAL)
    set_target_properties(LibTorch::cuda PROPERTIES
      IMPORTED_LOCATION "${LibTorch_LIBRARY_DIR}/libtorch_cuda.so"
      INTERFACE_LINK_LIBRARIES "${LibTorch_LIBRARY_DIR}/libc10_cuda.so;LibTorch::cpu")
  endif()
endif()
