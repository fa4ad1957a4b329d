allstep_gtest(shm_test SOURCES shm_test.cpp LIBRARIES allstep::collectives LABELS native)
