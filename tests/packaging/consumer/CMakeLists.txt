# A user's project around the program MAIN. With ALLSTEP_SOURCE it builds allstep too.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(ALLSTEP_SOURCE)
  include(FetchContent)
  FetchContent_Declare(allstep SOURCE_DIR "${ALLSTEP_SOURCE}" BINARY_DIR "${ALLSTEP_BUILD}")
  # Seen from there, ccache knows the objects of the build under test.
  set(CMAKE_CXX_COMPILER_LAUNCHER env -C "${ALLSTEP_BUILD}" "CCACHE_BASEDIR=${ALLSTEP_SOURCE}" ccache)
  FetchContent_MakeAvailable(allstep)
  unset(CMAKE_CXX_COMPILER_LAUNCHER)
else()
  find_package(allstep 0.2 REQUIRED)
endif()

add_executable(train "${MAIN}")
target_link_libraries(train PRIVATE allstep::runtime)
