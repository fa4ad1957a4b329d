target_sources(allstep_collectives PRIVATE exchange.cpp hub.cpp monitor.cpp net.cpp protocol.cpp)
