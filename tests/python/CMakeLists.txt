# Every rank of a real job runs the tests in ranks/, and stops at the first failure.
foreach(ranks 2 3)
  add_test(NAME python_on_${ranks}
           COMMAND allstep run -n ${ranks} --no-python
                   "${ALLSTEP_PYTHON}" -m pytest -x "${CMAKE_CURRENT_SOURCE_DIR}/ranks")
  set_tests_properties(python_on_${ranks} PROPERTIES TIMEOUT 900 ENVIRONMENT
    "ALLSTEP_DEVICE=cpu;ALLSTEP_TIMEOUT=300;PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endforeach()
allstep_pytest(test_processes.py)
