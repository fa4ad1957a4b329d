#pragma once

#include "trainer/config/trained_job.h"
#include "trainer/loop/job.h"

// The finished model in output.dir, and the files that describe it. Only rank 0 calls these.
namespace allstep::trainer {

void write_model_files(TrainerJob& job, TrainedJob trained);

/// Renames a model that is not as the job wrote it, and warns: it may be the user's own by now.
void set_aside_changed_model(TrainerJob& job);

/// Whether the model is there, and the files beside it can be read. Warns of one that cannot.
bool has_model_files(TrainerJob& job);

}  // namespace allstep::trainer
