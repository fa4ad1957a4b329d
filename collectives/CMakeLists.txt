find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)

allstep_folder_sources(sources . messages monitor shm stacks)
allstep_library(collectives ${sources})
target_include_directories(allstep_collectives SYSTEM PRIVATE "${ZSTD_INCLUDE_DIR}")
target_link_libraries(allstep_collectives PRIVATE Highway::hwy Threads::Threads "${ZSTD_LIBRARY}")
# Lets the small functions on a collective's path be inlined, although the library is shared.
target_compile_options(allstep_collectives PRIVATE -fno-semantic-interposition)
# Highway includes these once for each instruction set.
set_source_files_properties(reduce.cpp messages/byte_planes.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(mpi)
add_subdirectory(nccl)
