set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/examples")
# Their time is spent in LibTorch, so they are compiled for build speed.
add_compile_options(-O0)

add_library(example_support OBJECT example.cpp)
target_link_libraries(example_support PUBLIC allstep::runtime)

add_custom_target(allstep_examples)
foreach(name angular_margin captioning detection learnable_loss recurrent_state seq2seq)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE example_support)
  add_dependencies(allstep_examples ${name})
endforeach()

add_subdirectory(custom_task)
