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

# A GoogleTest program, run as one test. Those labelled "native" need no LibTorch and are also run
# under the sanitizers.
function(allstep_gtest name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
  allstep_test_program(${name} SOURCES ${arg_SOURCES} LIBRARIES ${arg_LIBRARIES} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 LABELS "${arg_LABELS}")
endfunction()

# A pytest file that drives the built programs, run as one test.
function(allstep_pytest file)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LABELS")
  file(RELATIVE_PATH name "${PROJECT_SOURCE_DIR}/tests" "${CMAKE_CURRENT_SOURCE_DIR}/${file}")
  add_test(NAME ${name} COMMAND "${ALLSTEP_PYTHON}" -m pytest "${CMAKE_CURRENT_SOURCE_DIR}/${file}")
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 LABELS "${arg_LABELS}"
                       ENVIRONMENT "ALLSTEP_BUILD_DIR=${PROJECT_BINARY_DIR}")
endfunction()

if(NOT ALLSTEP_LAUNCHER_ONLY)
  list(APPEND allstep_folders formats)
endif()
if(ALLSTEP_WITH_TORCH AND NOT ALLSTEP_LAUNCHER_ONLY)
  list(APPEND allstep_folders integration packaging)
endif()
list(REMOVE_ITEM allstep_folders benchmarks)
foreach(folder IN LISTS allstep_folders)
  add_subdirectory(${folder})
endforeach()
