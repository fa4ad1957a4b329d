add_executable(step step.cpp)
target_link_libraries(step PRIVATE allstep::runtime allstep_common)
set_target_properties(step PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/benchmarks")
