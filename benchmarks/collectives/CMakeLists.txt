find_package(cxxopts REQUIRED)
# Its patterns otherwise go through <regex>, which triples the time to compile.
add_compile_definitions(CXXOPTS_NO_REGEX)

allstep_program(allstep-bench main.cpp)
target_link_libraries(allstep-bench PRIVATE allstep::runtime cxxopts::cxxopts)

if(TARGET allstep_mpi AND ALLSTEP_BUILD_EXAMPLES)
  add_executable(bare_mpi bare_mpi.cpp)
  target_link_libraries(bare_mpi PRIVATE allstep_common allstep_mpi_library cxxopts::cxxopts)
  set_target_properties(bare_mpi PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/benchmarks")
endif()
