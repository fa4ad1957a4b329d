find_package(GTest REQUIRED)

# Test code only drives the product, so it is compiled for build speed.
if(NOT ALLSTEP_SANITIZE)
  add_compile_options(-O0)
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")

# A program in tests/bin.
function(allstep_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} allstep_common)
endfunction()

# A GoogleTest program, run as one test with the label "quick". Those labelled "native" need no
# LibTorch and are also run under the sanitizers.
function(allstep_gtest name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
  allstep_test_program(${name} SOURCES ${arg_SOURCES} LIBRARIES ${arg_LIBRARIES} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 LABELS "quick;${arg_LABELS}")
endfunction()

# A test that shows as skipped if it exits with 77. DEVICE is cpu, standin or gpu.
#
# scripts/gpu-check.sh runs a device's tests by STAGE, which is "long" unless given, if the Python
# packages in NEEDS are there. A test has the GPU to itself, but for those with ONE_RANK.
function(allstep_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "ONE_RANK" "DEVICE;STAGE" "COMMAND;LABELS;NEEDS")
  set(environment "ALLSTEP_BUILD_DIR=${PROJECT_BINARY_DIR}" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
  if(arg_DEVICE)
    list(APPEND environment "PYTHON_EXEC=${ALLSTEP_PYTHON}"
         "PYTHONPATH=${PROJECT_BINARY_DIR}/python:${PROJECT_SOURCE_DIR}/tests")
  endif()
  if(arg_DEVICE STREQUAL "cpu")
    list(APPEND environment ALLSTEP_DEVICE=cpu ALLSTEP_TIMEOUT=120)
  elseif(arg_DEVICE STREQUAL "gpu")
    list(APPEND environment ALLSTEP_DEVICE=cuda ALLSTEP_TIMEOUT=40)
    if(NOT "multi-gpu" IN_LIST arg_LABELS)
      list(APPEND arg_LABELS gpu)
    endif()
  elseif(arg_DEVICE STREQUAL "standin")
    if(NOT TARGET allstep_standin)
      return()
    endif()
    list(APPEND environment ALLSTEP_DEVICE=auto ALLSTEP_TIMEOUT=120
         "ALLSTEP_DEVICE_PLUGIN=$<TARGET_FILE:allstep_standin>")
    list(APPEND arg_LABELS standin)
  endif()
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  if(arg_LABELS MATCHES "gpu" AND NOT arg_ONE_RANK)
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
  if(arg_LABELS MATCHES "gpu|standin")
    if(NOT arg_STAGE)
      set(arg_STAGE long)
    endif()
    list(TRANSFORM arg_NEEDS PREPEND needs:)
    list(APPEND arg_LABELS stage:${arg_STAGE} ${arg_NEEDS})
  endif()
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77 LABELS "${arg_LABELS}"
                       ENVIRONMENT "${environment}")
endfunction()

# A pytest file that drives the built programs, run as one test, or as one on each of the DEVICES.
# ONLY is an expression for pytest's -k. Other arguments are allstep_test()'s, and come first.
function(allstep_pytest file)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "MARKER;ONLY" "DEVICES;LABELS")
  file(RELATIVE_PATH name "${PROJECT_SOURCE_DIR}/tests" "${CMAKE_CURRENT_SOURCE_DIR}/${file}")
  set(command "${ALLSTEP_PYTHON}" -m pytest "${CMAKE_CURRENT_SOURCE_DIR}/${file}")
  if(arg_MARKER)
    string(APPEND name ":${arg_MARKER}")
    list(APPEND command -m ${arg_MARKER})
  endif()
  if(arg_ONLY)
    list(APPEND command -k ${arg_ONLY})
  endif()
  set(rest ${arg_UNPARSED_ARGUMENTS} COMMAND ${command} LABELS ${arg_LABELS})
  if(NOT arg_DEVICES)
    allstep_test(${name} ${rest})
  endif()
  foreach(device IN LISTS arg_DEVICES)
    allstep_test(${name}:${device} DEVICE ${device} ${rest})
  endforeach()
endfunction()

# Those tests of a pytest file that are marked `marker`. Further arguments are labels.
function(allstep_marked_pytest file marker)
  allstep_pytest(${file} MARKER ${marker} LABELS ${ARGN})
endfunction()

# A suite that every rank of a real job runs, for each of the numbers of ranks given to a device.
# For GPU, "all" is a rank on each of several GPUs. Other arguments are as for allstep_pytest().
function(allstep_ranks_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMMAND;CPU;STANDIN;GPU")
  foreach(ranks IN LISTS arg_CPU)
    allstep_test(${name}_on_${ranks} DEVICE cpu
                 COMMAND allstep run -n ${ranks} --no-python ${arg_COMMAND})
  endforeach()
  foreach(ranks IN LISTS arg_STANDIN)
    allstep_test(${name}_on_${ranks}:standin DEVICE standin ${arg_UNPARSED_ARGUMENTS}
                 COMMAND allstep run -n ${ranks} --no-python ${arg_COMMAND})
  endforeach()
  foreach(ranks IN LISTS arg_GPU)
    set(rest ${arg_UNPARSED_ARGUMENTS})
    if(ranks STREQUAL "all")
      list(APPEND rest LABELS multi-gpu)
    elseif(ranks EQUAL 1 AND NOT "timings" IN_LIST rest)
      list(APPEND rest ONE_RANK)
    endif()
    allstep_test(${name}_on_${ranks}:gpu DEVICE gpu ${rest}
                 COMMAND "${ALLSTEP_PYTHON}" -m support.hardware ${ranks} ${arg_COMMAND})
  endforeach()
endfunction()

# Stands for tests that cannot be built without `lacking`. It shows as skipped, and fails in CI.
function(allstep_missing_suite name lacking)
  allstep_test(missing:${name} COMMAND sh -c
               "echo 'These tests need ${lacking}.' && test -z \"$CI\" && exit 77")
endfunction()

if(NOT ALLSTEP_LAUNCHER_ONLY)
  list(APPEND allstep_folders formats kernels)
endif()
if(ALLSTEP_WITH_TORCH AND NOT ALLSTEP_LAUNCHER_ONLY)
  list(APPEND allstep_folders integration packaging)
endif()
list(REMOVE_ITEM allstep_folders benchmarks)
if(TARGET allstep_nccl AND TARGET allstep_runtime)
  list(PREPEND allstep_folders standin)
endif()
foreach(folder IN LISTS allstep_folders)
  add_subdirectory(${folder})
endforeach()
