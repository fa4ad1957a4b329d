#pragma once

#include <optional>

#include "trainer/config/trained_job.h"

namespace allstep::trainer {

/// The job that trained `weights`: a checkpoint's folder, an output folder, or the model in one.
/// Nothing for weights from elsewhere.
std::optional<TrainedJob> find_trained_job(const Path& weights);

/// Takes from the latest checkpoint in output.dir what the job's data was, and whether its
/// BatchNorm saw the global batch if the config leaves that open.
void adopt_from_saved_job(Config& config);

}  // namespace allstep::trainer
