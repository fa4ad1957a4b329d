allstep_gtest(bootstrap_test SOURCES bootstrap_test.cpp LIBRARIES allstep::runtime)
allstep_gtest(many_ranks_test SOURCES many_ranks_test.cpp LIBRARIES allstep::runtime)
if(TARGET nccl_emulator)
  allstep_gtest(emulated_training_test SOURCES emulated_training_test.cpp
                LIBRARIES allstep::runtime nccl_emulator)
endif()

allstep_test_program(job SOURCES job.cpp
                     LIBRARIES allstep::runtime nlohmann_json::nlohmann_json)
allstep_marked_pytest(test_jobs.py cpu)
allstep_marked_pytest(test_jobs.py gpu gpu)
allstep_marked_pytest(test_jobs.py multi_gpu multi-gpu)
allstep_marked_pytest(test_trainer.py cpu)
allstep_marked_pytest(test_trainer.py gpu gpu)
allstep_marked_pytest(test_trainer.py multi_gpu multi-gpu)
allstep_pytest(test_hosts.py)
allstep_test_program(survivor SOURCES survivor.cpp LIBRARIES allstep::runtime)
allstep_pytest(test_survivors.py DEVICES cpu)
allstep_pytest(test_survivors.py DEVICES standin ONLY stock)
allstep_pytest(test_bench.py)
allstep_pytest(test_groups.py)

allstep_test_program(member SOURCES member.cpp LIBRARIES allstep::runtime)
allstep_pytest(test_members.py)
