allstep_folder_sources(sources .)
add_library(allstep_common STATIC ${sources})
# Private headers are named by their path in the source tree.
target_include_directories(allstep_common PUBLIC "${PROJECT_SOURCE_DIR}" include)
target_link_libraries(allstep_common PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
if(NOT ALLSTEP_LAUNCHER_ONLY)
  install(DIRECTORY include/ DESTINATION include)
endif()
