allstep_folder_sources(sources .)
allstep_test_program(runtime_test SOURCES ${sources}
                     LIBRARIES allstep::runtime nlohmann_json::nlohmann_json GTest::gtest ${CMAKE_DL_LIBS})
target_compile_definitions(runtime_test PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

foreach(ranks 1 2 3 5)
  add_test(NAME runtime_test_on_${ranks} COMMAND allstep run -n ${ranks} $<TARGET_FILE:runtime_test>)
  set_tests_properties(runtime_test_on_${ranks} PROPERTIES TIMEOUT 600
                       ENVIRONMENT "ALLSTEP_DEVICE=cpu;ALLSTEP_TIMEOUT=120")
endforeach()
