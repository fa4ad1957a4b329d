# A rank stops at its first failure, since the others would wait for it.
allstep_ranks_test(python COMMAND "${ALLSTEP_PYTHON}" -m pytest -x "${CMAKE_CURRENT_SOURCE_DIR}/ranks"
                   CPU 3 STANDIN 2 GPU 1 2 3)
allstep_pytest(test_processes.py)
allstep_pytest(test_spawn.py)
allstep_pytest(test_spawned.py)
allstep_pytest(test_ddp_scripts.py)
allstep_pytest(test_last_steps.py DEVICES standin gpu)
allstep_pytest(test_endings.py DEVICES standin gpu)
allstep_pytest(frameworks/test_frameworks.py)
allstep_pytest(test_survivors.py DEVICES cpu)
