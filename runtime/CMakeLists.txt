allstep_library(runtime
  allocator.cpp
  autocast.cpp
  checkpoint/adapters.cpp
  checkpoint/checkpoints.cpp
  checkpoint/directory.cpp
  checkpoint/snapshot.cpp
  checkpoint/stored.cpp
  checkpoint/writer.cpp
  collate.cpp
  exchange.cpp
  formats/files.cpp
  formats/manifest.cpp
  formats/safetensors_header.cpp
  gather.cpp
  graph_collectives.cpp
  group.cpp
  kernels.cpp
  metrics.cpp
  model_sync.cpp
  modules.cpp
  optim/optimizer_state.cpp
  optim/optimizers.cpp
  optim/rule.cpp
  random.cpp
  reducer/autograd.cpp
  reducer/block.cpp
  reducer/bucket_order.cpp
  reducer/gradients.cpp
  reducer/layout.cpp
  reducer/reducer.cpp
  replica.cpp
  replica_state.cpp
  replica_step.cpp
  sampler.cpp
  stop_signal.cpp
  tensor_buffer.cpp
  tensor_file.cpp
  trace.cpp
  value.cpp
  value_json.cpp)
target_link_libraries(allstep_runtime
  PUBLIC allstep::collectives LibTorch::cpu
  PRIVATE Highway::hwy nlohmann_json::nlohmann_json ZLIB::ZLIB Threads::Threads)
# Highway includes it once for each instruction set.
set_source_files_properties(kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(bootstrap)
add_subdirectory(cuda)
add_subdirectory(bench)

# The runtime loads these by name, so nothing else would have them built along with it.
foreach(plugin allstep_cuda allstep_mpi)
  if(TARGET ${plugin})
    add_dependencies(allstep_runtime ${plugin})
  endif()
endforeach()
