# Compiler settings, and the functions that declare allstep's targets.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  # The hot loops are written in SIMD by hand; -O3 only slows the build.
  string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
  find_program(ALLSTEP_CCACHE ccache)
  if(ALLSTEP_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER
        "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${ALLSTEP_CCACHE}")
  endif()
endif()

# A file spends most of its time in LibTorch's or the standard headers, so files are compiled and
# linted in batches. Names in anonymous namespaces must therefore differ within a target.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_INSTALL_RPATH "$ORIGIN" "$ORIGIN/../lib")
if(NOT SKBUILD)
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
endif()

# Designated initialisers that leave fields at their defaults are how options are passed here.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${ALLSTEP_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict) # GCC 12 misreads "literal" + std::string.
endif()
if(ALLSTEP_SANITIZE)
  add_compile_options(-fsanitize=${ALLSTEP_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -UNDEBUG)
  add_link_options(-fsanitize=${ALLSTEP_SANITIZE})
endif()

# A shared library allstep_<name>, exported as allstep::<name>. It sees its own folder and the
# public headers of what it links, which is what keeps dependencies pointing one way.
function(allstep_library name)
  add_library(allstep_${name} SHARED ${ARGN})
  add_library(allstep::${name} ALIAS allstep_${name})
  set_target_properties(allstep_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(allstep_${name} PUBLIC cxx_std_20)
  target_include_directories(allstep_${name}
    PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>"
    PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  if(NOT ALLSTEP_SANITIZE)
    target_link_options(allstep_${name} PRIVATE LINKER:--no-undefined)
  endif()
  install(TARGETS allstep_${name} EXPORT allstep LIBRARY DESTINATION lib)
  install(DIRECTORY include/ DESTINATION include)
endfunction()

# A module lib/liballstep_<name>.so that is loaded only when a job needs it.
function(allstep_plugin name)
  add_library(allstep_${name} MODULE ${ARGN})
  target_include_directories(allstep_${name} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  install(TARGETS allstep_${name} LIBRARY DESTINATION lib)
endfunction()

# An installed program in bin/.
function(allstep_program name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  install(TARGETS ${name} RUNTIME DESTINATION bin)
endfunction()
