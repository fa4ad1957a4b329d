allstep_folder_sources(sources .)
allstep_test_program(runtime_test SOURCES ${sources}
                     LIBRARIES allstep::runtime nlohmann_json::nlohmann_json GTest::gtest ${CMAKE_DL_LIBS})
target_compile_definitions(runtime_test PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

allstep_ranks_test(runtime_test STAGE exactness COMMAND $<TARGET_FILE:runtime_test>
                   CPU 1 3 STANDIN 1 3 GPU 1 2)
allstep_ranks_test(runtime_test COMMAND $<TARGET_FILE:runtime_test> CPU 2)
set_property(TEST runtime_test_on_2 APPEND PROPERTY LABELS quick)
allstep_ranks_test(runtime_test COMMAND $<TARGET_FILE:runtime_test> GPU 3)
