#pragma once

#include "trainer/loop/job.h"

// The trainer's commands. All of them are collective.
namespace allstep::trainer {

/// Starts, resumes or extends the job. Returns the exit code.
int train(TrainerJob& job);
void check(TrainerJob& job);
void eval(TrainerJob& job);
void predict(TrainerJob& job);

/// The data of eval and predict: --input, else the test data, else the validation data.
Split held_out_split(TrainerJob& job);

/// Refuses a job without training data, or whose [eval] keys ask for what it does not have. Returns
/// the split that training is evaluated on, if there is one.
std::optional<Split> watched_split(const TrainerJob& job);

}  // namespace allstep::trainer
