add_subdirectory(shm)

allstep_gtest(large_job_test SOURCES compression_test.cpp monitor_test.cpp schedule_test.cpp
              LIBRARIES allstep::collectives LABELS native)

# One suite for all backends. test_backends.py runs it as a process for each rank.
add_library(conformance_suite OBJECT conformance_test.cpp faults_test.cpp)
target_link_libraries(conformance_suite PUBLIC allstep::collectives allstep_common GTest::gtest_main)
allstep_test_program(conformance SOURCES rig.cpp LIBRARIES conformance_suite)

allstep_marked_pytest(test_backends.py shm native)
allstep_marked_pytest(test_backends.py tcp native)

if(TARGET allstep_mpi_backend)
  target_sources(conformance PRIVATE mpi_test.cpp)
  target_compile_definitions(conformance PRIVATE ALLSTEP_TEST_MPI)
  target_link_libraries(conformance PRIVATE allstep_mpi_backend)
  allstep_marked_pytest(test_backends.py mpi native)
  allstep_marked_pytest(test_backends.py large)
elseif(ALLSTEP_WITH_MPI)
  allstep_missing_suite(mpi "MPI")
endif()

if(TARGET allstep_nccl)
  add_library(nccl_emulator STATIC emulator/cuda.cpp emulator/fabric.cpp emulator/nccl.cpp)
  target_link_libraries(nccl_emulator PUBLIC allstep_nccl)

  target_sources(conformance PRIVATE nccl_rig.cpp)
  target_compile_definitions(conformance PRIVATE ALLSTEP_TEST_NCCL ALLSTEP_TEST_EMULATOR)
  target_link_libraries(conformance PRIVATE nccl_emulator)
  allstep_marked_pytest(test_backends.py emulated native)
  allstep_gtest(nccl_test SOURCES nccl_test.cpp nccl_abort_test.cpp nccl_memory_test.cpp
                LIBRARIES nccl_emulator LABELS native)
  if(TARGET allstep_python)
    allstep_pytest(test_on_standin.py DEVICES standin)
  endif()
elseif(ALLSTEP_WITH_CUDA)
  allstep_missing_suite(nccl_and_standin "the headers of CUDA and NCCL")
endif()

if(TARGET allstep_nccl_vendor)
  allstep_test_program(conformance_gpu SOURCES rig.cpp nccl_rig.cpp
                       LIBRARIES conformance_suite allstep_nccl_vendor)
  target_compile_definitions(conformance_gpu PRIVATE ALLSTEP_TEST_NCCL)
endif()
if(ALLSTEP_WITH_TORCH)
  allstep_marked_pytest(test_backends.py gpu gpu)
  allstep_marked_pytest(test_backends.py multi_gpu multi-gpu)
endif()
