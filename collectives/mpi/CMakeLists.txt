if(ALLSTEP_WITH_MPI)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(NOT ALLSTEP_WITH_MPI OR NOT MPI_C_FOUND)
  message(STATUS "allstep: without MPI, so CPU jobs run on one host only")
  return()
endif()
message(STATUS "allstep: MPI ${MPI_C_VERSION} in ${MPI_C_LIBRARIES}")

# MPI's C interface, as C++ code sees it.
add_library(allstep_mpi_library INTERFACE)
target_link_libraries(allstep_mpi_library INTERFACE MPI::MPI_C)
target_compile_definitions(allstep_mpi_library INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

add_library(allstep_mpi_backend OBJECT library.cpp world.cpp)
target_link_libraries(allstep_mpi_backend PUBLIC allstep::collectives allstep_common allstep_mpi_library)

allstep_plugin(mpi)
target_link_libraries(allstep_mpi PRIVATE allstep_mpi_backend)
