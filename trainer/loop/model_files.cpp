#include "trainer/loop/model_files.h"

#include <allstep/safetensors.h>

#include "runtime/api/internal.h"
#include "trainer/data/signature.h"
#include "trainer/tasks/weights.h"

namespace allstep::trainer {
namespace {

std::string checksum_of(const NamedTensors& weights) {
  return concat(std::hex, detail::fingerprint(Dict(weights.begin(), weights.end())));
}

/// Empty if the job's record has none, or is lost.
std::string recorded_checksum(const OutputPaths& paths) {
  try {
    return TrainedJob::load(paths.trained_job).weights;
  } catch (const InputError&) {
    return "";
  }
}

/// What is wrong with the model's file, or "".
std::string damage_to_model(const OutputPaths& paths) {
  try {
    const std::string found = checksum_of(load_safetensors(paths.model));
    const std::string recorded = recorded_checksum(paths);
    if (recorded.empty() || found == recorded) return "";
    return short_path(paths.model) + " has other weights than the job wrote";
  } catch (const detail::Unavailable&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

void write_model_files(TrainerJob& job, TrainedJob trained) {
  set_aside_changed_model(job);
  const NamedTensors weights = state_dict(*job.model);
  trained.weights = checksum_of(weights);
  job.task->save_with_model(job.paths.folder);
  write_file(job.paths.trained_job, trained.to_toml());
  save_safetensors(job.paths.model, weights);
}

void set_aside_changed_model(TrainerJob& job) {
  if (!is_present(job.paths.model)) return;
  const std::string damage = damage_to_model(job.paths);
  if (damage.empty()) return;
  Path kept = job.paths.model.native() + ".damaged";
  while (is_present(kept)) kept += "_";
  detail::rename_path(job.paths.model, kept, detail::refuse_file);
  job.console.warn(concat(damage, "; it is now ", short_path(kept)));
}

bool has_model_files(TrainerJob& job) {
  const OutputPaths& paths = job.paths;
  try {
    if (is_present(paths.trained_job))
      Document::parse(TrainedJob::load(paths.trained_job).config, paths.trained_job);
    if (!job.config.custom) Signature::load(paths.signature);
  } catch (const InputError& error) {
    job.console.warn(error.what());
    return false;
  }
  return is_present(paths.model);
}

}  // namespace allstep::trainer
