#include "trainer/config/config.h"

#include <algorithm>
#include <array>

#include "trainer/config/keys.h"

namespace allstep::trainer {
namespace {

/// What other tools call our keys, where that is too far from our name to be found by spelling.
constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kOtherNames{{
    {"learning_rate", "optimizer.lr"},
    {"num_epochs", "train.epochs"},
    {"max_epochs", "train.epochs"},
    {"num_workers", "data.threads"},
    {"workers", "data.threads"},
    {"num_classes", "data.classes"},
    {"vocab_size", "model.vocabulary"},
    {"max_grad_norm", "train.clip_norm"},
    {"gradient_accumulation_steps", "train.accumulate"},
    {"early_stopping", "eval.patience"},
}};

void reject_if_unknown(const std::string& name, const std::string& origin,
                       const std::vector<Key>& keys, bool custom_task) {
  if (std::ranges::count(keys, name, &Key::name) > 0) return;
  if (custom_task && name.starts_with("task.")) return;
  if (name.starts_with("model.arguments.")) return;
  std::vector<std::string> names;
  for (const Key& key : keys) {
    if (key.section() == name) refuse(origin, ": ", name, " is a section; write [", name, "]");
    names.push_back(key.name);
  }
  std::string suggestion = nearest(name, names);
  for (const auto& [theirs, ours] : kOtherNames) {
    if (name.substr(name.rfind('.') + 1) == theirs) suggestion = ours;
  }
  refuse(origin, ": unknown key ", name, "; the nearest is ", suggestion);
}

/// Throws about a key, at the line that set it.
template <typename... Parts>
void require(bool holds, const Config& config, const std::string& key, const Parts&... problem) {
  if (!holds) refuse(config.document.origin(key), ": ", key, " ", problem...);
}

/// A table's keys must name one kind of job, and the model must be of that kind.
void check_table(const Config& config) {
  const DataConfig& data = config.data;
  const ModelConfig& model = config.model;
  require(data.prompt.empty() || !data.completion.empty(), config, "data.prompt",
          "needs data.completion");
  require(data.completion.empty() || !data.prompt.empty(), config, "data.completion",
          "needs data.prompt");
  require(data.prompt.empty() || (data.label.empty() && data.text.empty()), config, "data.prompt",
          "cannot go with data.label or data.text");
  require(data.image.empty() || !data.reads_tokens(), config, "data.image",
          "cannot go with data.text or data.prompt");
  require(data.reads_tokens() || !config.document.find("data.tokenizer"), config, "data.tokenizer",
          "needs the column to read: set data.text, or data.prompt and data.completion");
  require(!data.reads_tokens() || !data.tokenizer.empty(), config,
          data.text.empty() ? "data.prompt" : "data.text", "needs data.tokenizer");
  require(data.reads_tokens() || !data.label.empty(), config, "data.label",
          "is missing; it names the column to predict");
  if (!model.python.empty()) return;
  require(!data.reads_tokens() || data.predicts_tokens(), config, "model.name",
          "has no network that predicts a label from text; set model.python");
  require(!model.convolutional() || !data.image.empty(), config, "model.name",
          in_quotes(model.name), " needs data.image, the column of the images' file names");
}

void check_built_in(Config& config) {
  ModelConfig& model = config.model;
  DataConfig& data = config.data;
  require(!model.name.empty() || !model.python.empty(), config, "model.name",
          "is missing, and so is model.python");
  require(model.python.empty() || model.python.find(':') != std::string::npos, config,
          "model.python", "must be FILE.py:NAME or MODULE:NAME, not ", in_quotes(model.python));
  require(!data.format.empty(), config, "data.format", "is missing");
  require(!data.path.empty(), config, "data.path", "is missing");
  if (data.is_table()) check_table(config);
  require(!model.python.empty() || (model.name == "gpt") == data.predicts_tokens(), config,
          "data.format",
          data.is_table()
              ? R"("table" goes with model.name "gpt" exactly if it is text without a label)"
              : R"("text" and model.name "gpt" go with each other only)");
  require(model.width % model.heads == 0, config, "model.heads", "(", model.heads,
          ") must divide model.width (", model.width, ")");
  require(!model.replace_head || !model.init.empty(), config, "model.replace_head",
          "needs model.init");
  require(!model.batch_norm || config.train.batch_size >= 2, config, "train.batch_size",
          "must be at least 2 with model.batch_norm");
  require(data.resize.size() <= 2, config, "data.resize", "must be one side or [height, width]");
  require(data.crop.size() <= 2, config, "data.crop", "must be one side or [height, width]");
  require(data.channels != 2, config, "data.channels", "must be 1 or 3");
  if (data.reads_tokens()) data.sequence_length = data.sequence_length.value_or(model.context);
  if (model.name == "gpt") {
    require(data.sequence_length <= model.context, config, "data.sequence_length",
            "must be at most model.context (", model.context, ")");
  }
  if (data.reads_image_files()) data.channels = data.channels.value_or(3);
}

/// Goes by the name's last word, so that it also covers a task's "macro_f1".
bool is_better_when_higher(const std::string& metric) {
  const std::string word = metric.substr(metric.find_last_of("_/- ") + 1);
  return word.ends_with("accuracy") || word == "f1" || word == "auc" || word == "r2";
}

void check_recipe(Config& config) {
  TrainConfig& train = config.train;
  OptimizerConfig& optimizer = config.optimizer;
  require(optimizer.betas.size() == 2, config, "optimizer.betas", "must be two numbers");
  require(!optimizer.nesterov || optimizer.momentum > 0, config, "optimizer.nesterov",
          "needs an optimizer.momentum above 0");
  require(train.precision == "full" || train.dtype == "float32", config, "train.precision",
          R"(needs train.dtype = "float32")");
  const CountOrAuto& size = train.micro_batch_size;
  require(train.accumulate == 1 || (!size.count && !size.automatic), config,
          "train.micro_batch_size", "cannot go with train.accumulate: set one of them");
  require(!train.deterministic || !train.cudnn_benchmark, config, "train.cudnn_benchmark",
          "may pick other algorithms in each run, so it cannot go with train.deterministic");
  require(config.schedule.min_lr <= optimizer.lr, config, "schedule.min_lr",
          "must be at most optimizer.lr");
  if (!train.epochs && !train.max_steps) train.epochs = 1;
  if (!optimizer.weight_decay) optimizer.weight_decay = optimizer.name == "adamw" ? 0.01 : 0.0;
  if (config.eval.goal == "auto") {
    config.eval.goal = is_better_when_higher(config.eval.metric) ? "max" : "min";
  }
  const std::string& callback = config.output.callback;
  require(callback.empty() || callback.find(':') != std::string::npos, config, "output.callback",
          "must be FILE.py:NAME or MODULE:NAME, not ", in_quotes(callback));
  config.output.dir = output_folder_of(config.document);
}

}  // namespace

Path output_folder_of(const Document& document) {
  Path folder = document.file().parent_path() / "runs" / document.file().stem();
  if (const Entry* entry = document.find("output.dir")) entry->read(folder);
  return folder;
}

Config resolve(Document document, bool custom_task) {
  Config config;
  config.custom = custom_task;
  config.document = std::move(document);
  const std::vector<Key> keys = keys_of(config);

  if (const Entry* program = config.document.find("task.program"); program && !custom_task) {
    refuse(program->origin, ": this job has its own worker; start ", program->value.to_toml(),
           " in place of allstep-train, or use allstep train");
  }
  for (const auto& [name, entry] : config.document.entries()) {
    reject_if_unknown(name, entry.origin, keys, custom_task);
  }
  for (const std::string& name : config.document.removed()) {
    reject_if_unknown(name, "--set", keys, custom_task);
  }
  for (const Key& key : keys) {
    if (const auto entry = config.document.find_table(key.name)) key.assign(*entry);
  }

  // A key without effect is no error, so that --set can swap a model or an optimizer.
  Config defaults;
  const std::vector<Key> default_keys = keys_of(defaults);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const std::optional<Entry> entry = config.document.find_table(keys[i].name);
    if (!entry || keys[i].scope.includes(config)) continue;
    config.warnings.push_back(concat(entry->origin, ": ", keys[i].name,
                                     " has no effect here; it is for ", keys[i].scope.description));
    std::visit([&]<typename T>(T* field) { *field = *std::get<T*>(default_keys[i].field); },
               keys[i].field);
  }

  if (!custom_task) check_built_in(config);
  check_recipe(config);
  return config;
}

}  // namespace allstep::trainer
