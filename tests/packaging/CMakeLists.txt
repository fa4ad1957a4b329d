allstep_pytest(test_cmake.py)
if(ALLSTEP_BUILD_PYTHON)
  allstep_pytest(test_wheel.py)
endif()
