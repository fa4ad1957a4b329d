#include "trainer/report/job_inputs.h"

#include "trainer/report/files.h"

namespace allstep::trainer {

std::vector<JobInput> inputs_of(const Config& config, const Arguments& arguments) {
  std::vector<JobInput> inputs{{"the config", config.document.file()},
                               {"data.path", config.data.path},
                               {"data.validation_path", config.data.validation_path},
                               {"data.test_path", config.data.test_path},
                               {"model.init", config.model.init},
                               {"--weights", arguments.weights},
                               {"--input", arguments.input}};
  for (const auto& [key, entry] : config.document.entries()) {
    if (!key.starts_with("task.") && key != "data.tokenizer") continue;
    try {
      std::vector<Path> paths;
      entry.read(paths);
      for (Path& path : paths) inputs.push_back({key, std::move(path)});
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the value is no path.
    }
  }
  std::erase_if(inputs, [](const JobInput& input) { return !is_present(input.path); });
  return inputs;
}

bool is_same_file(const Path& one, const Path& other) {
  std::error_code error;
  return std::filesystem::equivalent(one, other, error);
}

bool lies_in_folder(const Path& path, const Path& folder) {
  std::error_code error;
  for (Path above : {std::filesystem::absolute(path, error).lexically_normal(),
                     std::filesystem::weakly_canonical(path, error)}) {
    for (; above.has_relative_path(); above = above.parent_path()) {
      if (is_same_file(above, folder)) return true;
    }
  }
  return false;
}

}  // namespace allstep::trainer
