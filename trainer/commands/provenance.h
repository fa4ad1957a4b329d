#pragma once

#include <optional>

#include "trainer/config/trained_job.h"

namespace allstep::trainer {

/// The job that trained `weights`: a checkpoint's folder, an output folder, or the model in one.
/// Nothing for weights from elsewhere.
std::optional<TrainedJob> find_trained_job(const Path& weights);

/// Whether the folder has checkpoints of a job whose BatchNorm saw each rank's share.
bool began_with_local_batch_norm(const Path& output_folder);

}  // namespace allstep::trainer
