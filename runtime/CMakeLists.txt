allstep_folder_sources(sources api base bootstrap checkpoint checkpoint/formats comm context data
  elastic kernels loss nn objects optim reducer replica verify)
allstep_library(runtime ${sources})
target_link_libraries(allstep_runtime
  PUBLIC allstep::collectives LibTorch::cpu
  PRIVATE Highway::hwy nlohmann_json::nlohmann_json Deflate::deflate ${CMAKE_DL_LIBS})
# at::RecordFunction has another layout without NDEBUG, and LibTorch is released with it.
target_compile_options(allstep_runtime PRIVATE -DNDEBUG)
# Highway includes it once for each instruction set.
set_source_files_properties(kernels/simd.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(bootstrap/cuda)

# The runtime loads these by name, so nothing else would have them built along with it.
foreach(plugin allstep_cuda allstep_mpi)
  if(TARGET ${plugin})
    add_dependencies(allstep_runtime ${plugin})
  endif()
endforeach()
