#include "launcher/cli/config.h"

#include <algorithm>
#include <filesystem>

#include "common/config/document.h"
#include "common/programs.h"
#include "launcher/cli/program.h"

namespace allstep::launcher {
namespace {

template <typename Action>
void leaving_errors_to_the_trainer(const Action& action) {
  try {
    action();
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the trainer meets it again.
  }
}

std::string find_task_program(const std::string& name, const Path& path) {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(path, ignored)) return path;
  if (!contains(name, "/")) {
    if (const auto found = find_companion(name)) return *found;
  }
  throw UsageError(concat("task.program: there is no program ", path.string()));
}

}  // namespace

Path config_path(const Words& arguments) {
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    const bool last = word + 1 == arguments.end();
    if (*word == "--") return last ? "" : word[1];
    if (!word->starts_with('-')) return *word;
    if (!last && std::ranges::count(kTrainerValueFlags, *word) > 0) ++word;
  }
  return {};
}

Words values_of(const std::string& flag, const Words& words) {
  Words values;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == flag && word + 1 != words.end()) {
      values.push_back(*++word);
    } else if (word->starts_with(flag + '=')) {
      values.push_back(word->substr(flag.size() + 1));
    }
  }
  return values;
}

ConfigPeek peek_at_config(const Words& trainer_arguments) {
  Document document;
  leaving_errors_to_the_trainer([&] { document = Document::load(config_path(trainer_arguments)); });
  for (const std::string& assignment : values_of("--set", trainer_arguments)) {
    leaving_errors_to_the_trainer([&] { document.set(assignment); });
  }
  const auto read = [&](const char* key, auto& result) {
    const Entry* entry = document.find(key);
    if (entry) leaving_errors_to_the_trainer([&] { entry->read(result); });
  };
  ConfigPeek peek;
  std::string name;
  Path program;
  read("distributed.backend", peek.backend);
  read("distributed.timeout", peek.timeout);
  read("train.device", peek.device);
  read("task.program", name);
  read("task.program", program);
  if (!program.empty() && !names_python_file(name)) peek.program = find_task_program(name, program);
  return peek;
}

}  // namespace allstep::launcher
