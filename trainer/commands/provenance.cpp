#include "trainer/commands/provenance.h"

#include "runtime/checkpoint/checkpoint_reader.h"
#include "runtime/checkpoint/directory.h"
#include "trainer/loop/progress.h"
#include "trainer/report/output_folder.h"

namespace allstep::trainer {
namespace {

std::optional<TrainedJob> job_in_checkpoint(const Path& folder) {
  if (!detail::read_manifest(folder).values.contains(kProgressName)) return std::nullopt;
  detail::CheckpointReader stored(folder, 0, 1);
  stored.select(kProgressName);
  Progress progress = Progress::from_value(stored.get("value"));
  return TrainedJob{std::move(progress.config), progress.identity["data.path"],
                    folder / detail::kManifestName};
}

}  // namespace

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
