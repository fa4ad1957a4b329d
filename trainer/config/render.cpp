#include "trainer/config/render.h"

#include <algorithm>
#include <array>
#include <utility>

#include "trainer/config/keys.h"
#include "trainer/report/json.h"

namespace allstep::trainer {
namespace {

struct Template {
  std::string_view kind;
  std::string_view layout;
  std::string_view keys;
};

constexpr std::array<Template, 6> kTemplates{{
    {"images", "a folder with a subfolder of JPEG or PNG files for each class", R"(
      model = {name = "cnn"}
      data = {format = "images", path = "data", resize = 32, flip = true, validation = 0.1}
      train = {epochs = 10, batch_size = 64})"},
    {"text", "a text file, a folder of them, or token ids in a .npy file", R"(
      model = {name = "gpt"}
      data = {format = "text", path = "input.txt", validation = 0.05}
      train = {epochs = 10, batch_size = 32, clip_norm = 1.0}
      optimizer = {decay_norms_and_biases = false}
      schedule = {name = "cosine", warmup_steps = 100})"},
    {"npy", "a folder with train_x.npy and train_y.npy, and perhaps test_x.npy and test_y.npy", R"(
      model = {name = "mlp"}
      data = {format = "npy", path = "data", validation = 0.1}
      train = {epochs = 10})"},
    {"regression", "a folder with train_x.npy, and the values to predict in train_y.npy", R"(
      model = {name = "mlp"}
      data = {format = "npy", path = "data", target = "value", validation = 0.1}
      train = {epochs = 10})"},
    {"idx", "a folder of MNIST-style files, plain or .gz", R"(
      model = {name = "cnn"}
      data = {format = "idx", path = "data", validation = 0.1}
      train = {epochs = 10})"},
    {"table", "a CSV, TSV, JSON Lines or Parquet file, a pattern or a folder of them", ""},
}};

/// Starts a section when a key is the first of it.
class Sections {
 public:
  bool begins(const Key& key) { return std::exchange(current_, key.section()) != key.section(); }

 private:
  std::string current_;
};

/// A key that the template sets is live; the others are comments that show their defaults.
std::string template_line(const Key& key, const Key& unset, const Config& config) {
  std::optional<Literal> value = unset.value();
  const bool live = config.document.find_table(key.name).has_value();
  if (live) value = key.value();
  if (const auto* path = std::get_if<Path*>(&key.field); path && live) {
    const Path relative = (*path)->lexically_relative(config.document.file().parent_path());
    if (!relative.empty() && *relative.begin() != "..") value = Literal{relative.string()};
  }
  const std::string text = value ? value->to_toml() : std::string(key.example);
  std::string line = concat(live ? "" : "# ", key.leaf(), " = ", text);
  line.resize(std::max<std::size_t>(line.size(), 28), ' ');
  return concat(line, " # ", key.help,
                key.choices.empty() ? "" : " Takes " + key.describe_type() + ".", "\n");
}

Json json_of_literal(const Literal& literal) {
  return std::visit(
      []<typename Kind>(const Kind& content) -> Json {
        if constexpr (std::is_same_v<Kind, std::monostate>) {
          return nullptr;
        } else if constexpr (std::is_same_v<Kind, Literal::List>) {
          Json items = Json::array();
          for (const Literal& item : content) items.push_back(json_of_literal(item));
          return items;
        } else if constexpr (std::is_same_v<Kind, Literal::Table>) {
          Json fields = Json::object();
          for (std::size_t i = 0; i < content.names.size(); ++i)
            fields[content.names[i]] = json_of_literal(content.values[i]);
          return fields;
        } else {
          return content;
        }
      },
      literal.content);
}

}  // namespace

std::string render_resolved(Config config) {
  std::string text;
  Sections sections;
  for (const Key& key : keys_of(config)) {
    const std::optional<Literal> value = key.value();
    if (!value || !key.scope.includes(config) || key.section() == "task") continue;
    if (sections.begins(key)) text += concat(text.empty() ? "" : "\n", "[", key.section(), "]\n");
    text += concat(key.leaf(), " = ", value->to_toml(), "\n");
  }
  if (!config.custom) return text;
  text += "\n[task]\n";
  for (const auto& [name, entry] : config.document.entries()) {
    if (!name.starts_with("task.")) continue;
    const Literal value = name == "task.program" ? Literal{config.program.string()} : entry.value;
    text += concat(name.substr(name.find('.') + 1), " = ", value.to_toml(), "\n");
  }
  return text;
}

std::string render_json(Config config) {
  Json keys;
  for (const auto& [name, entry] : config.document.entries()) {
    if (name.starts_with("task.")) keys[name] = json_of_literal(entry.value);
  }
  for (const Key& key : keys_of(config)) {
    const std::optional<Literal> value = key.value();
    if (value && key.scope.includes(config)) keys[key.name] = json_of_literal(*value);
  }
  return json_text(keys);
}

std::vector<std::string> template_kinds() {
  std::vector<std::string> kinds;
  kinds.reserve(kTemplates.size());
  for (const Template& entry : kTemplates) kinds.emplace_back(entry.kind);
  return kinds;
}

std::string render_template(const std::string& kind, const Path& file,
                            const std::vector<std::string>& assignments,
                            const std::string& suggested) {
  const auto* chosen = std::ranges::find(kTemplates, kind, &Template::kind);
  if (chosen == kTemplates.end()) {
    refuse("--kind must be one of ", join(template_kinds()), ", not ", kind);
  }
  Document document = Document::parse(concat(chosen->keys, suggested), file);
  for (const std::string& assignment : assignments) document.set(assignment);
  Config config = resolve(std::move(document), /*custom_task=*/false);
  Config defaults;
  const std::vector<Key> keys = keys_of(config);
  const std::vector<Key> default_keys = keys_of(defaults);

  std::string text = concat("# An allstep job. Point data.path at\n# ", chosen->layout,
                            ".\n# Relative paths start at this file's folder.\n");
  Sections sections;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (!keys[i].scope.includes(config) || keys[i].section() == "task") continue;
    if (sections.begins(keys[i])) text += concat("\n[", keys[i].section(), "]\n");
    text += template_line(keys[i], default_keys[i], config);
  }
  return text;
}

std::string render_reference() {
  Config defaults;
  std::string text;
  Sections sections;
  for (const Key& key : keys_of(defaults)) {
    if (sections.begins(key)) {
      text += concat("\n### [", key.section(), "]\n\n",
                     "| Key | Type | Default | Meaning | For | Fixed |\n",
                     "|---|---|---|---|---|---|\n");
    }
    const std::optional<Literal> value = key.value();
    text +=
        concat("| `", key.leaf(), "` | ", key.describe_type(), " | ",
               value ? concat("`", value->to_toml(), "`") : "", " | ", key.help, " | ",
               key.scope.description, " | ", key.on_resume == OnResume::Fixed ? "yes" : "", " |\n");
  }
  return text;
}

}  // namespace allstep::trainer
