allstep_gtest(launcher_test SOURCES parts_test.cpp protocol_test.cpp verdict_test.cpp fuzz_messages.cpp
              LIBRARIES allstep_launcher LABELS native)
set_source_files_properties(fuzz_messages.cpp verdict_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

allstep_gtest(common_test SOURCES admission_test.cpp common_test.cpp LABELS native)
allstep_test_program(worker_tool SOURCES worker_tool.cpp)

add_library(fake_cuda_driver MODULE fake_cuda_driver.cpp)
set_target_properties(fake_cuda_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/fake_driver")

foreach(file test_commands.py test_logs.py test_nodes.py test_services.py test_supervision.py)
  allstep_pytest(${file} LABELS native)
endforeach()
if(NOT ALLSTEP_LAUNCHER_ONLY)
  allstep_test_program(hanging_worker SOURCES hanging_worker.cpp LIBRARIES allstep::collectives)
  allstep_pytest(test_stacks.py LABELS native)
endif()
allstep_pytest(test_verify.py)
find_program(ALLSTEP_MPIRUN mpirun)
if(ALLSTEP_WITH_MPI AND ALLSTEP_MPIRUN)
  allstep_pytest(test_mpirun.py)
elseif(ALLSTEP_WITH_MPI)
  allstep_missing_suite(mpirun "mpirun")
endif()
if(ALLSTEP_WITH_TORCH AND NOT ALLSTEP_LAUNCHER_ONLY)
  allstep_pytest(test_pytorch.py)
endif()
