#include "launcher/cli/config.h"

#include <toml++/toml.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "common/file.h"
#include "common/host.h"
#include "launcher/cli/program.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLongestConfig = 1 << 20;

fs::path expand_home(const std::string& path) {
  const auto home = environment_variable("HOME");
  return home && path.starts_with("~/") ? *home + path.substr(1) : path;
}

fs::path config_path(const Words& arguments) {
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    const bool last = word + 1 == arguments.end();
    if (*word == "--") return last ? fs::path() : expand_home(word[1]);
    if (!word->starts_with('-')) return expand_home(*word);
    if (!last && std::ranges::count(kTrainerValueFlags, *word) > 0) ++word;
  }
  return {};
}

toml::table parse_or_empty(std::string_view text) {
  try {
    return toml::parse(text);
  } catch (const toml::parse_error&) {
    return {};
  }
}

/// The last `--set key=value`, whose value is a TOML string or bare text.
std::optional<std::string> overridden(const std::string& key, const Words& arguments) {
  std::optional<std::string> value;
  for (const std::string_view setting : values_of("--set", arguments)) {
    const auto equals = setting.find('=');
    if (equals == std::string_view::npos || trim(setting.substr(0, equals)) != key) continue;
    const std::string text(trim(setting.substr(equals + 1)));
    value = parse_or_empty("value = " + text)["value"].value_or(text);
  }
  return value;
}

std::string find_task_program(const std::string& name, const fs::path& folder) {
  const fs::path path = fs::absolute(folder / expand_home(name));
  std::error_code ignored;
  if (fs::is_regular_file(path, ignored)) return path;
  if (!contains(name, "/")) {
    if (const auto found = find_companion(name)) return *found;
  }
  throw UsageError(concat("task.program: there is no program ", path.string()));
}

}  // namespace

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
  const fs::path path = config_path(trainer_arguments);
  std::error_code ignored;
  // Reading a pipe would block, or take the text away from the trainer.
  const auto text = fs::is_regular_file(path, ignored) ? try_read_file(path, kLongestConfig) : "";
  const toml::table config = parse_or_empty(text.value_or(""));
  const auto setting = [&](const std::string& key) {
    return overridden(key, trainer_arguments).value_or(config.at_path(key).value_or(std::string()));
  };
  ConfigPeek peek{.program = setting("task.program"),
                  .backend = setting("distributed.backend"),
                  .device = setting("train.device")};
  const auto timeout = overridden("distributed.timeout", trainer_arguments);
  peek.timeout = timeout ? parse_or_empty("value = " + *timeout)["value"].value<double>()
                         : config.at_path("distributed.timeout").value<double>();
  if (names_python_file(peek.program)) peek.program.clear();
  if (!peek.program.empty()) {
    const bool in_file = !overridden("task.program", trainer_arguments);
    peek.program = find_task_program(peek.program, in_file ? path.parent_path() : ".");
  }
  return peek;
}

}  // namespace allstep::launcher
