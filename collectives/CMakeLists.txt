allstep_folder_sources(sources . messages monitor shm stacks)
allstep_library(collectives ${sources})
target_link_libraries(allstep_collectives PRIVATE Highway::hwy Threads::Threads)
# Lets the small functions on a collective's path be inlined, although the library is shared.
target_compile_options(allstep_collectives PRIVATE -fno-semantic-interposition)
# Highway includes it once for each instruction set.
set_source_files_properties(reduce.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(mpi)
add_subdirectory(nccl)
