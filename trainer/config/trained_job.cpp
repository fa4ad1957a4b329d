#include "trainer/config/trained_job.h"

#include <algorithm>
#include <array>

#include "trainer/config/keys.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

constexpr std::string_view kDataComment = "# Trained on: ";
constexpr std::string_view kWeightsComment = "# Checksum of the weights: ";

std::string folder_comment(const std::string& key) { return concat("# Folder of ", key, ": "); }

/// Fixed keys of [model] and [data] that have no effect on a trained model's results.
constexpr std::array<std::string_view, 7> kOnlyForTraining{
    "model.dropout", "model.replace_head", "model.freeze",      "data.shuffle",
    "data.padding",  "data.flip",          "data.class_weights"};

/// Keys that default to the trained job's values, but may be given others. A tokenizer is compared
/// by its content, when it is loaded.
constexpr std::array<std::string_view, 9> kOnlyDefaults{
    "data.path",   "data.validation_path", "data.test_path", "data.image_folder", "data.decimal",
    "data.format", "data.tokenizer",       "train.dtype",    "train.precision"};

bool binds(const Key& key) {
  if (key.name == "train.seed") return true;  // The seed chooses the validation samples.
  return key.on_resume == OnResume::Fixed &&
         (key.section() == "model" || key.section() == "data") &&
         std::ranges::count(kOnlyForTraining, key.name) == 0 &&
         std::ranges::count(kOnlyDefaults, key.name) == 0;
}

bool is_task_key(const std::string& name) {
  return name.starts_with("task.") && name != "task.program";
}

/// Whether a task's key names a file. Such a key may change, since files move; the task's
/// fingerprint tells whether they hold the same data.
bool names_a_file(const Entry& entry) {
  const auto* text = std::get_if<std::string>(&entry.value.content);
  return text != nullptr && !text->empty() && is_present(entry.folder / *text);
}

void inherit(Document& document, const Document& trained) {
  Config defaults;
  const std::vector<Key> keys = keys_of(defaults);
  for (auto [name, entry] : trained.entries()) {
    const auto holds_it = [&name = name](const Key& key) {
      return (name == key.name || name.starts_with(key.name + ".")) &&
             (binds(key) || std::ranges::count(kOnlyDefaults, key.name) > 0);
    };
    if (!is_task_key(name) && std::ranges::none_of(keys, holds_it)) continue;
    if (document.find_table(name) || std::ranges::count(document.removed(), name) > 0) continue;
    entry.folder = document.file().parent_path();
    document.put(entry);
  }
}

std::string text_of(const std::optional<Literal>& value) {
  return value ? value->to_toml() : "unset";
}

std::string text_of(const Entry* entry) { return entry ? entry->value.to_toml() : "unset"; }

/// The quoted text after `comment`, if the job has that line.
std::string text_after(std::string_view comment, const TrainedJob& job) {
  std::string text;
  const std::size_t found = job.config.find(comment);
  if (found == std::string::npos) return text;
  const std::size_t start = found + comment.size();
  const std::string quoted = job.config.substr(start, job.config.find('\n', start) - start);
  const Document line = Document::parse(concat("text = ", detail::trim(quoted)), job.file);
  for (const auto& [name, entry] : line.entries()) entry.read(text);
  return text;
}

}  // namespace

std::string TrainedJob::to_toml() const {
  std::string text =
      concat("# The job that trained the model beside this file. eval and predict go by it.\n",
             kDataComment, in_quotes(data), "\n", kWeightsComment, in_quotes(weights), "\n");
  for (const auto& [key, folder] : folders)
    text += concat(folder_comment(key), in_quotes(folder.string()), "\n");
  return concat(text, "\n", config);
}

TrainedJob TrainedJob::load(const Path& file) {
  TrainedJob job{.config = read_text(file, 16 * Document::kMaxBytes), .file = file};
  job.data = text_after(kDataComment, job);
  job.weights = text_after(kWeightsComment, job);
  for (const char* key : kKeysWithFolders) {
    if (const Path folder = text_after(folder_comment(key), job); !folder.empty())
      job.folders[key] = folder;
  }
  return job;
}

Config resolve_as_trained(Document document, const TrainedJob& trained, bool custom_task) {
  Document stored = Document::parse(trained.config, trained.file);
  stored.erase("task.program");
  if (custom_task == (stored.find("data.format") != nullptr)) {
    refuse(document.origin("task.program"), ": the weights were trained ",
           custom_task ? "without" : "with", " a task.program; see ", short_path(trained.file));
  }
  inherit(document, stored);
  Config now = resolve(std::move(document), custom_task);
  Config then = resolve(std::move(stored), custom_task);

  const auto compare = [&](const std::string& key, const std::string& is, const std::string& was) {
    if (is == was) return;
    refuse(now.document.origin(key), ": ", key, " is ", is, ", but the weights were trained with ",
           was, " (", short_path(trained.file),
           ").\nChange it back or leave it out; --as-configured uses the config as it is.");
  };
  const std::vector<Key> keys = keys_of(now);
  const std::vector<Key> trained_keys = keys_of(then);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    // Another data.format has other keys.
    if (!binds(keys[i]) || !keys[i].scope.includes(now)) continue;
    compare(keys[i].name, text_of(keys[i].value()), text_of(trained_keys[i].value()));
  }
  for (const Config* side : {&now, &then}) {
    for (const auto& [name, entry] : side->document.entries()) {
      const Entry* current = now.document.find(name);
      if (!is_task_key(name) || (current && names_a_file(*current))) continue;
      compare(name, text_of(current), text_of(then.document.find(name)));
    }
  }
  now.trained_on = trained.data;
  return now;
}

}  // namespace allstep::trainer
