allstep_library(collectives
  communicator.cpp
  diagnosis.cpp
  file_descriptor.cpp
  reduce.cpp
  shm/algorithms.cpp
  shm/communicator.cpp
  shm/queue.cpp
  shm/rounds.cpp
  shm/segment.cpp
  shm/sockets.cpp)
target_link_libraries(allstep_collectives PRIVATE Highway::hwy Threads::Threads)
# Lets the small functions on a collective's path be inlined, although the library is shared.
target_compile_options(allstep_collectives PRIVATE -fno-semantic-interposition)
# Highway includes it once for each instruction set.
set_source_files_properties(reduce.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(monitor)
add_subdirectory(mpi)
add_subdirectory(nccl)
