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

# A file spends most of its time in LibTorch's or the standard headers, so the files of a folder are
# compiled and linted as one batch. Names in anonymous namespaces must therefore differ within it.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()

function(allstep_batch_by_folder directory)
  get_directory_property(targets DIRECTORY "${directory}" BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
    get_property(sources TARGET ${target} PROPERTY SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cpp$")
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${directory}" NORMALIZE)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(RELATIVE_PATH folder BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
      string(MAKE_C_IDENTIFIER "${folder}" batch)
      set_source_files_properties("${source}" DIRECTORY "${directory}"
                                  PROPERTIES UNITY_GROUP ${batch})
    endforeach()
  endforeach()
  get_directory_property(children DIRECTORY "${directory}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    allstep_batch_by_folder("${child}")
  endforeach()
endfunction()

# Sets `result` to the .cpp files that lie directly in the folders.
function(allstep_folder_sources result)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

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
  add_compile_options(-fsanitize=${ALLSTEP_SANITIZE} -fno-sanitize-recover=all -g1 -UNDEBUG)
  # Optimising what the address sanitizer has instrumented would take longer than all the tests.
  if(ALLSTEP_SANITIZE MATCHES address)
    add_compile_options(-O0)
  else()
    add_compile_options(-O1)
  endif()
  add_link_options(-fsanitize=${ALLSTEP_SANITIZE})
endif()

# A shared library allstep_<name>, exported as allstep::<name>.
function(allstep_library name)
  add_library(allstep_${name} SHARED ${ARGN})
  add_library(allstep::${name} ALIAS allstep_${name})
  set_target_properties(allstep_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(allstep_${name} PUBLIC cxx_std_20)
  target_include_directories(allstep_${name}
    PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>"
           "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/common/include>")
  target_link_libraries(allstep_${name} PRIVATE allstep_common)
  if(NOT ALLSTEP_SANITIZE)
    target_link_options(allstep_${name} PRIVATE LINKER:--no-undefined)
  endif()
  install(TARGETS allstep_${name} EXPORT allstep LIBRARY DESTINATION lib)
  install(DIRECTORY include/ DESTINATION include)
endfunction()

# A module lib/liballstep_<name>.so that is loaded only when a job needs it.
function(allstep_plugin name)
  add_library(allstep_${name} MODULE ${ARGN})
  target_link_libraries(allstep_${name} PRIVATE allstep_common)
  install(TARGETS allstep_${name} LIBRARY DESTINATION lib)
endfunction()

# An installed program in bin/.
function(allstep_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE allstep_common)
  install(TARGETS ${name} RUNTIME DESTINATION bin)
endfunction()
