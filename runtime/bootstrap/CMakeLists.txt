target_sources(allstep_runtime PRIVATE
  connect.cpp cores.cpp environment.cpp plugins.cpp roster.cpp store_server.cpp tcp_store.cpp)
target_link_libraries(allstep_runtime PRIVATE ${CMAKE_DL_LIBS})
