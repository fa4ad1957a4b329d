# The stand-in device, which ALLSTEP_DEVICE_PLUGIN loads in place of CUDA. It is never installed.
allstep_folder_sources(sources .)
add_library(allstep_standin MODULE ${sources})
set_target_properties(allstep_standin PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/lib")
target_include_directories(allstep_standin PRIVATE "${PROJECT_SOURCE_DIR}/runtime/include")
target_link_libraries(allstep_standin PRIVATE nccl_emulator LibTorch::cpu)
