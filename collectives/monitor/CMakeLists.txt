target_sources(allstep_collectives PRIVATE exchange.cpp net.cpp)
