#pragma once

#include "trainer/loop/job.h"

namespace allstep::trainer {

/// Collective. The task that [model] and [data] describe. It keeps a reference to the job.
std::unique_ptr<Task> make_built_in_task(TrainerJob& job);

}  // namespace allstep::trainer
