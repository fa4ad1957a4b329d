# cxxopts is used as a header only, so that the program loads nothing but libc.
find_path(CXXOPTS_INCLUDE_DIR cxxopts.hpp REQUIRED)

allstep_folder_sources(sources cli job logs process protocol verify)
add_library(allstep_launcher STATIC ${sources})
target_include_directories(allstep_launcher SYSTEM PRIVATE "${CXXOPTS_INCLUDE_DIR}")
target_compile_definitions(allstep_launcher PRIVATE
  CXXOPTS_NO_REGEX "ALLSTEP_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(allstep_launcher PUBLIC allstep_common)

allstep_program(allstep main.cpp)
target_link_libraries(allstep PRIVATE allstep_launcher)

# Loading libstdc++ would be a good part of a launch.
include(CheckLinkerFlag)
check_linker_flag(CXX "-static-libstdc++;-static-libgcc" ALLSTEP_HAS_STATIC_LIBSTDCXX)
if(ALLSTEP_HAS_STATIC_LIBSTDCXX AND NOT ALLSTEP_SANITIZE)
  target_link_options(allstep PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections)
endif()
