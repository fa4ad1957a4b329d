# Both libraries are used as headers only, so that the program loads nothing but libc.
find_path(CXXOPTS_INCLUDE_DIR cxxopts.hpp REQUIRED)
find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h REQUIRED)

add_library(allstep_launcher STATIC
  cli/commands.cpp cli/config.cpp cli/doctor.cpp cli/flags.cpp cli/mpirun.cpp cli/options.cpp
  cli/program.cpp
  job/cause.cpp job/coordinator.cpp job/environment.cpp job/host_link.cpp job/link.cpp job/node.cpp
  job/rank_link.cpp job/remote_link.cpp job/workers.cpp
  logs/console.cpp logs/log_folder.cpp logs/screen.cpp logs/stream.cpp logs/writer.cpp
  net/channel.cpp net/hmac.cpp net/message.cpp net/socket.cpp
  system/keeper.cpp system/machine.cpp system/numa.cpp system/poller.cpp system/posix.cpp
  system/process.cpp system/text.cpp)
target_include_directories(allstep_launcher PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(allstep_launcher SYSTEM PRIVATE
  "${CXXOPTS_INCLUDE_DIR}" "${TOMLPLUSPLUS_INCLUDE_DIR}")
target_compile_definitions(allstep_launcher PRIVATE
  CXXOPTS_NO_REGEX TOML_ENABLE_FORMATTERS=0 "ALLSTEP_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(allstep_launcher PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

allstep_program(allstep main.cpp)
target_link_libraries(allstep PRIVATE allstep_launcher)

# Loading libstdc++ would be a good part of a launch.
include(CheckLinkerFlag)
check_linker_flag(CXX "-static-libstdc++;-static-libgcc" ALLSTEP_HAS_STATIC_LIBSTDCXX)
if(ALLSTEP_HAS_STATIC_LIBSTDCXX AND NOT ALLSTEP_SANITIZE)
  target_link_options(allstep PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections)
endif()
