#include "trainer/config/comparison.h"

#include <algorithm>
#include <array>

#include "trainer/config/keys.h"

namespace allstep::trainer {
namespace {

/// Beside the paths. The group itself compares what "auto" makes of the device and the backend.
constexpr std::array<std::string_view, 8> kKeysOfAHost{
    "data.threads",    "train.device",        "train.cudnn_benchmark", "distributed.backend",
    "distributed.pin", "distributed.timeout", "output.tensorboard",    "output.callback"};

/// In the order of Command.
constexpr std::array<const char*, 5> kCommandNames{"train", "eval", "predict", "check", "init"};

constexpr std::size_t kMostListed = 8;

const char* set_or_unset(bool set) { return set ? "set" : "unset"; }

/// "0.1 on ranks 0, 2; 0.2 on rank 1", or nothing if there is one value.
std::string describe_values(const std::string& key, const std::vector<ComparedKeys>& of_ranks,
                            const std::vector<int>& ids) {
  using Row = std::pair<std::string, std::vector<int>>;
  std::vector<Row> rows;
  for (int rank = 0; rank < std::ssize(of_ranks); ++rank) {
    const auto found = of_ranks[rank].find(key);
    const std::string value = found == of_ranks[rank].end() ? "unset" : found->second;
    auto row = std::ranges::find(rows, value, &Row::first);
    if (row == rows.end()) row = rows.insert(row, Row{value, {}});
    row->second.push_back(ids[rank]);
  }
  if (rows.size() == 1) return "";
  std::vector<std::string> parts;
  for (auto& [value, ranks] : rows) {
    if (parts.size() == kMostListed) {
      parts.push_back(concat("and ", counted(std::ssize(rows) - kMostListed, "other value")));
      break;
    }
    const std::size_t more = ranks.size() - std::min(ranks.size(), kMostListed);
    ranks.resize(ranks.size() - more);
    parts.push_back(concat(value, " on ", detail::name_ranks(ranks),
                           more > 0 ? concat(" and ", more, " more") : ""));
  }
  return join(parts, "; ");
}

}  // namespace

ComparedKeys compared_keys(Config config, const Arguments& arguments) {
  ComparedKeys values{{"the command", kCommandNames[static_cast<std::size_t>(arguments.command)]},
                      {"--trace", set_or_unset(arguments.trace)},
                      {"--input", set_or_unset(!arguments.input.empty())},
                      {"--weights", set_or_unset(!arguments.weights.empty())},
                      {"model.init", set_or_unset(!config.model.init.empty())}};
  for (const Key& key : keys_of(config)) {
    if (std::holds_alternative<Path*>(key.field)) continue;
    if (std::ranges::count(kKeysOfAHost, key.name) > 0) continue;
    if (const std::optional<Literal> value = key.value()) values[key.name] = value->to_toml();
  }
  return values;
}

ComparedKeys compared_task_keys(const Config& config, const std::set<std::string>& paths) {
  ComparedKeys values;
  for (const auto& [name, entry] : config.document.entries()) {
    if (!name.starts_with("task.") || name == "task.program") continue;
    const auto* text = std::get_if<std::string>(&entry.value.content);
    const bool is_path = paths.contains(name) || (text != nullptr && text->starts_with('/'));
    values[name] = is_path ? "a path" : entry.value.to_toml();
  }
  return values;
}

std::string describe_differences(const std::vector<ComparedKeys>& of_ranks,
                                 const std::vector<int>& ids) {
  std::set<std::string> keys;
  for (const ComparedKeys& values : of_ranks) {
    for (const auto& [key, value] : values) keys.insert(key);
  }
  std::string lines;
  for (const std::string& key : keys) {
    const std::string values = describe_values(key, of_ranks, ids);
    if (!values.empty()) lines += concat("\n  ", key, " is ", values);
  }
  if (lines.empty()) return "";
  return concat("the ranks' configs differ:", lines,
                "\nGive every rank the same config file and the same flags.");
}

}  // namespace allstep::trainer
