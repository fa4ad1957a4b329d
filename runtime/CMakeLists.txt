allstep_library(runtime
  group.cpp
  tensor_buffer.cpp)
target_link_libraries(allstep_runtime
  PUBLIC allstep::collectives LibTorch::cpu
  PRIVATE Highway::hwy nlohmann_json::nlohmann_json ZLIB::ZLIB Threads::Threads)

foreach(folder bootstrap cuda bench)
  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt")
    add_subdirectory(${folder})
  endif()
endforeach()
