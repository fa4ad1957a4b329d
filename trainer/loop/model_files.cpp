#include "trainer/loop/model_files.h"

#include <allstep/safetensors.h>

#include <algorithm>
#include "runtime/api/internal.h"
#include "trainer/data/signature.h"
#include "trainer/tasks/python_module_proxy.h"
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

/// Moves the files in `written` to output.dir, and lists them. Replaces only files of that list.
void adopt_exported_files(TrainerJob& job, const Path& written) {
  const OutputPaths& paths = job.paths;
  const std::vector<Path> earlier = paths.exported_files();
  std::vector<std::string> names;
  for (const Path& file : list_files(written)) {
    const Path name = file.lexically_relative(written);
    const Path target = paths.folder / name;
    if (!is_present(target) || std::ranges::count(earlier, target) > 0) {
      names.push_back(name);
    } else if (!job.config.custom) {  // A task may write such files itself.
      refuse(short_path(target), " is not from this job; move it away");
    }
  }
  write_file(paths.exported, join(names, "\n") + "\n");
  for (const std::string& name : names) {
    make_folder((paths.folder / name).parent_path());
    detail::rename_path(written / name, paths.folder / name, detail::refuse_file);
  }
}

void export_model(TrainerJob& job) {
  const Exporter exporter = exporter_of(*job.model);
  if (!exporter) return;
  const Path written = job.paths.exported.native() + "-new";
  std::error_code ignored;
  std::filesystem::remove_all(written, ignored);
  try {
    make_folder(written);
    exporter(job.paths.folder, written);
    adopt_exported_files(job, written);
  } catch (const InputError& error) {
    // An earlier export would pass for this model's.
    for (const Path& file : job.paths.exported_files()) std::filesystem::remove(file, ignored);
    job.console.warn(
        concat("the model is saved, but not the files for from_pretrained(). The same ",
               "command tries again.\n", error.what()));
  }
  std::filesystem::remove_all(written, ignored);
}

bool has_exported_files(const OutputPaths& paths) {
  return is_present(paths.exported) && std::ranges::all_of(paths.exported_files(), is_present);
}

}  // namespace

void write_model_files(TrainerJob& job, TrainedJob trained) {
  set_aside_changed_model(job);
  const NamedTensors weights = state_dict(*job.model);
  trained.weights = checksum_of(weights);
  for (const char* key : kKeysWithFolders) {
    if (const Entry* entry = job.config.document.find(key)) trained.folders[key] = entry->folder;
  }
  job.task->save_with_model(job.paths.folder);
  write_file(job.paths.trained_job, trained.to_toml());
  save_safetensors(job.paths.model, weights);
  export_model(job);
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
  return is_present(paths.model) && (!exporter_of(*job.model) || has_exported_files(paths));
}

}  // namespace allstep::trainer
