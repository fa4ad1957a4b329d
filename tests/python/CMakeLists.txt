set(pytest "${ALLSTEP_PYTHON}" -m pytest)
set(offline -k "not distilgpt2")

# The files of ranks/ that say little of a device, and so run on one only with one rank.
set(host_topics cursor loader published_models rank_zero same_data sampler saved_state
                sharded_state split_loaders stock_losses)
# The stages of gpu-check.sh in which files run on two ranks. Any other file is in "long".
set(stage_of_device_exact exactness)
set(stage_of_device_safety faults)
set(stage_of_fsdp frameworks)
set(stage_of_torch_backend frameworks)
set(stage_of_training rest)
set(needs_of_batch_norm torchvision)
set(needs_of_published_models torchvision transformers)
set(needs_of_stock_losses torchvision transformers)
set(needs_of_rank_zero torchmetrics)

file(GLOB files CONFIGURE_DEPENDS ranks/test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE ".*/test_(.*)\\.py" "\\1" topic "${file}")
  set(name python/ranks/test_${topic}.py)
  allstep_ranks_test(${name} STAGE exactness NEEDS ${needs_of_${topic}}
                     COMMAND ${pytest} ${offline} "${file}" GPU 1)
  if(topic IN_LIST host_topics)
    list(APPEND host_files "${file}")
    continue()
  endif()
  list(APPEND device_files "${file}")
  # One of several ranks stops at its first failure, since the others would wait for it.
  if(stage_of_${topic})
    allstep_ranks_test(${name} STAGE ${stage_of_${topic}} COMMAND ${pytest} -x "${file}"
                       STANDIN 2 GPU 2)
  else()
    allstep_ranks_test(${name} COMMAND ${pytest} -x "${file}" GPU 2)
    list(APPEND long_files "${file}")
  endif()
endforeach()
# Without a GPU the files share jobs, since importing torch takes longer than most of them.
allstep_ranks_test(python/ranks COMMAND ${pytest} -x ${long_files} STANDIN 2)
allstep_ranks_test(python/ranks/host COMMAND ${pytest} -x ${host_files} CPU 3)
allstep_ranks_test(python/ranks COMMAND ${pytest} -x ${device_files} CPU 3)
set_property(TEST python/ranks_on_3 APPEND PROPERTY LABELS quick)
allstep_ranks_test(python/ranks STAGE exactness NEEDS torchmetrics torchvision transformers
                   COMMAND ${pytest} ${offline} "${CMAKE_CURRENT_SOURCE_DIR}/ranks" STANDIN 1)

allstep_pytest(test_stub.py DEVICES cpu LABELS quick)
allstep_pytest(test_docstrings.py DEVICES cpu)
allstep_pytest(test_benchmarks.py)
allstep_pytest(test_processes.py)
allstep_pytest(test_spawn.py)
allstep_pytest(test_spawned.py)
allstep_pytest(test_stacks.py DEVICES cpu)
allstep_pytest(test_ddp_scripts.py)
allstep_pytest(test_last_steps.py DEVICES standin gpu)
allstep_pytest(test_endings.py STAGE faults DEVICES standin gpu)
allstep_pytest(test_survivors.py DEVICES cpu)
allstep_pytest(test_fixed_micro_batches.py DEVICES cpu standin)
allstep_pytest(verify/test_corpus.py DEVICES cpu)
allstep_pytest(verify/test_jobs.py DEVICES cpu)
allstep_pytest(verify/test_jobs.py ONLY config_job_is DEVICES standin gpu)
allstep_pytest(releases/test_releases.py DEVICES cpu)
allstep_pytest(frameworks/test_adapters.py DEVICES cpu)
allstep_pytest(frameworks/test_frameworks.py DEVICES cpu)
file(READ "${PROJECT_SOURCE_DIR}/pyproject.toml" metadata)
string(REGEX MATCHALL "(accelerate|lightning|transformers)~=[0-9.]+" frameworks "${metadata}")
allstep_pytest(frameworks/test_frameworks.py STAGE frameworks NEEDS ${frameworks} trl peft
               ONLY every_rank DEVICES standin gpu)

set(device_step "${PROJECT_SOURCE_DIR}/benchmarks/device_step.py")
allstep_ranks_test(device_step STAGE timings NEEDS torchvision
                   COMMAND "${ALLSTEP_PYTHON}" "${device_step}" GPU 1 all)
allstep_ranks_test(device_step STAGE timings
                   COMMAND "${ALLSTEP_PYTHON}" -m support.standin "${device_step}" --tiny STANDIN 2)
