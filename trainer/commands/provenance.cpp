#include "trainer/commands/provenance.h"

#include "runtime/api/internal.h"
#include "trainer/loop/progress.h"
#include "trainer/report/output_folder.h"

namespace allstep::trainer {
namespace {

std::optional<Progress> progress_in_checkpoint(const Path& folder) {
  if (!detail::read_manifest(folder).values.contains(kProgressName)) return std::nullopt;
  detail::CheckpointReader stored(folder, 0, 1);
  stored.select(kProgressName);
  return Progress::from_value(stored.get("value"));
}

std::optional<TrainedJob> job_in_checkpoint(const Path& folder) {
  std::optional<Progress> progress = progress_in_checkpoint(folder);
  if (!progress) return std::nullopt;
  return TrainedJob{std::move(progress->config), progress->identity["data.path"],
                    folder / detail::kManifestName};
}

}  // namespace

void adopt_from_saved_job(Config& config) {
  const OutputPaths paths{config.output.dir};
  if (!is_folder(paths.checkpoints)) return;
  const detail::Directory checkpoints(paths.checkpoints);
  for (const std::int64_t step : checkpoints.steps()) {
    try {
      std::optional<Progress> progress = progress_in_checkpoint(checkpoints.folder(step));
      if (!progress) continue;
      if (config.document.find("train.sync_batch_norm") == nullptr)
        config.train.sync_batch_norm = progress->identity["train.sync_batch_norm"] == "true";
      config.trained_on = progress->identity["data.path"];
      return;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): resuming deals with a damaged one.
    }
  }
}

std::optional<TrainedJob> find_trained_job(const Path& weights) {
  try {
    if (is_present(weights / detail::kManifestName)) return job_in_checkpoint(weights);
    const OutputPaths paths{is_folder(weights) ? weights : weights.parent_path()};
    if (!is_folder(weights) && weights != paths.model) return std::nullopt;
    if (!is_present(paths.model)) return std::nullopt;
    if (is_present(paths.trained_job)) return TrainedJob::load(paths.trained_job);

    // The first release kept the config only in its checkpoints.
    if (!is_folder(paths.checkpoints)) return std::nullopt;
    const detail::Directory checkpoints(paths.checkpoints);
    const std::vector<std::int64_t> steps = checkpoints.steps();
    return steps.empty() ? std::nullopt : job_in_checkpoint(checkpoints.folder(steps[0]));
  } catch (const Error& error) {
    refuse("cannot tell which job trained ", short_path(weights), ": ", error.what(),
           "\n--as-configured uses the config as it is.");
  }
}

}  // namespace allstep::trainer
