add_executable(step step.cpp)
target_link_libraries(step PRIVATE allstep::runtime)
set_target_properties(step PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/benchmarks")
