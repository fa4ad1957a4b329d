#include "trainer/config/keys.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace allstep::trainer {
namespace {

using enum OnResume;

constexpr double kLargest = 1e12;
constexpr Range kCount{.low = 1, .high = kLargest};
constexpr Range kCountOrZero{.low = 0, .high = kLargest};
constexpr Range kPositive{.low = 0, .open_low = true};
constexpr Range kNotNegative{.low = 0};
constexpr Range kFraction{.low = 0, .high = 1, .open_high = true};
constexpr Range kWidth{.low = 1, .high = 1 << 20};
constexpr Range kSide{.low = 1, .high = 4096};

constexpr Scope kAll;
constexpr Scope kNoTask{"jobs without a task", [](const Config& c) { return !c.custom; }};
constexpr Scope kPython{"Python models",
                        [](const Config& c) { return !c.custom && !c.model.python.empty(); }};
constexpr Scope kBuiltIn{"built-in models",
                         [](const Config& c) { return !c.custom && c.model.python.empty(); }};
constexpr Scope kMlp{"mlp",
                     [](const Config& c) { return kBuiltIn.includes(c) && c.model.name == "mlp"; }};
constexpr Scope kGpt{"gpt",
                     [](const Config& c) { return kBuiltIn.includes(c) && c.model.name == "gpt"; }};
constexpr Scope kText{"text", [](const Config& c) { return !c.custom && c.data.reads_tokens(); }};
constexpr Scope kTextFiles{"text files",
                           [](const Config& c) { return !c.custom && c.data.format == "text"; }};
constexpr Scope kLanguage{"language models",
                          [](const Config& c) { return !c.custom && c.data.predicts_tokens(); }};
constexpr Scope kClasses{"classes", [](const Config& c) {
                           return !c.custom && !c.data.predicts_tokens() &&
                                  c.data.target == "class";
                         }};
constexpr Scope kTable{"tables", [](const Config& c) { return !c.custom && c.data.is_table(); }};
constexpr Scope kLabelledTable{"tables with a label", [](const Config& c) {
                                 return kTable.includes(c) && !c.data.predicts_tokens();
                               }};
constexpr Scope kFeatureTable{"tables of features", [](const Config& c) {
                                return kTable.includes(c) && !c.data.reads_tokens() &&
                                       !c.data.reads_image_files();
                              }};
constexpr Scope kLanguageTable{"language models on tables", [](const Config& c) {
                                 return kTable.includes(c) && c.data.predicts_tokens();
                               }};
constexpr Scope kImageTable{"tables of images", [](const Config& c) {
                              return kTable.includes(c) && c.data.reads_image_files();
                            }};
constexpr Scope kNotGpt{"all models but gpt", [](const Config& c) { return !kGpt.includes(c); }};
constexpr Scope kSmall{"mlp and cnn", [](const Config& c) {
                         return kBuiltIn.includes(c) &&
                                (c.model.name == "mlp" || c.model.name == "cnn");
                       }};
constexpr Scope kArrays{"npy and idx data", [](const Config& c) {
                          return !c.custom && (c.data.format == "npy" || c.data.format == "idx");
                        }};
constexpr Scope kLabels{"npy and idx classes", [](const Config& c) {
                          return kArrays.includes(c) && c.data.target == "class";
                        }};
constexpr Scope kCrossEntropy{
    "classes and text", [](const Config& c) { return !c.custom && c.data.target == "class"; }};
constexpr Scope kTargets{"npy and idx data, and tables with a label", [](const Config& c) {
                           return kArrays.includes(c) || kLabelledTable.includes(c);
                         }};
constexpr Scope kFiles{"image files",
                       [](const Config& c) { return !c.custom && c.data.reads_image_files(); }};
constexpr Scope kPixels{"arrays and images",
                        [](const Config& c) { return kArrays.includes(c) || kFiles.includes(c); }};
constexpr Scope kSgd{"sgd", [](const Config& c) { return c.optimizer.name == "sgd"; }};
constexpr Scope kAdam{"adam and adamw", [](const Config& c) { return c.optimizer.name != "sgd"; }};
constexpr Scope kCosine{"cosine", [](const Config& c) { return c.schedule.name == "cosine"; }};
constexpr Scope kStep{"step", [](const Config& c) { return c.schedule.name == "step"; }};

template <typename T>
std::optional<Literal> to_literal(const T& field) {
  std::optional<Literal> literal;
  literal.emplace().content = field;
  return literal;
}

std::optional<Literal> to_literal(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional(Literal{text});
}

std::optional<Literal> to_literal(const Path& path) { return to_literal(path.string()); }

template <typename T>
std::optional<Literal> to_literal(const std::optional<T>& field) {
  return field ? to_literal(*field) : std::nullopt;
}

template <typename T>
std::optional<Literal> to_literal(const std::vector<T>& items) {
  Literal::List list(items.size());
  for (std::size_t i = 0; i < items.size(); ++i) list[i].content = items[i];
  return Literal{std::move(list)};
}

std::optional<Literal> to_literal(const Numbers& numbers) {
  return numbers.automatic ? Literal{"auto"} : to_literal(numbers.values);
}

std::optional<Literal> to_literal(const CountOrAuto& field) {
  return field.automatic ? Literal{"auto"} : to_literal(field.count);
}

template <typename T>
void read_into(T& field, const Entry& entry) {
  entry.read(field);
}

void read_into(CountOrAuto& field, const Entry& entry) {
  const auto* word = std::get_if<std::string>(&entry.value.content);
  if (word && *word != "auto") entry.must_be(R"(an integer or "auto")");
  field = {.automatic = word != nullptr};
  if (!word) entry.read(field.count);
}

bool within(const Range& range, const Literal& value) {
  if (const auto* list = std::get_if<Literal::List>(&value.content)) {
    return std::ranges::all_of(*list, [&](const Literal& item) { return within(range, item); });
  }
  if (const auto* integer = std::get_if<std::int64_t>(&value.content)) {
    return range.contains(static_cast<double>(*integer));
  }
  const auto* number = std::get_if<double>(&value.content);
  return !number || range.contains(*number);
}

std::string list_choices(const std::vector<std::string>& choices) {
  std::string text;
  for (const std::string& choice : choices) {
    text += concat(text.empty()                 ? ""
                   : &choice == &choices.back() ? " or "
                                                : ", ",
                   '"', choice, '"');
  }
  return text;
}

}  // namespace

// clang-format off
std::vector<Key> keys_of(Config& config) {
  auto& model = config.model;
  auto& data = config.data;
  auto& train = config.train;
  auto& optimizer = config.optimizer;
  auto& schedule = config.schedule;
  auto& eval = config.eval;
  auto& distributed = config.distributed;
  auto& checkpoint = config.checkpoint;
  auto& output = config.output;
  return {
    {"model.name", &model.name, "A built-in network.",
     Fixed, kBuiltIn, {}, {"mlp", "cnn", "resnet18", "gpt"}},
    {"model.python", &model.python, "FILE.py:NAME or MODULE:NAME, which makes an nn.Module in its place.",
     Fixed, kNoTask, {}, {}, R"("model.py:Net")"},
    {"model.arguments", &model.arguments, "Its keywords.", Fixed, kPython},
    {"model.hidden", &model.hidden, "Widths of the hidden layers.", Fixed, kMlp, kWidth},
    {"model.batch_norm", &model.batch_norm, "BatchNorm after each hidden or convolutional layer.",
     Fixed, kSmall},
    {"model.dropout", &model.dropout, "Dropout probability.", Fixed, kBuiltIn, kFraction},
    {"model.layers", &model.layers, "Transformer blocks.", Fixed, kGpt, {1, 1024}},
    {"model.width", &model.width, "Embedding width.", Fixed, kGpt, kWidth},
    {"model.heads", &model.heads, "Attention heads; must divide the width.", Fixed, kGpt, kWidth},
    {"model.context", &model.context, "Positions that the model can see.", Fixed, kGpt, kWidth},
    {"model.vocabulary", &model.vocabulary, "Tokens. Unset: 256 for bytes, the tokenizer's, or the largest id + 1.",
     Fixed, kLanguage, {1, 1 << 24}, {}, "50257"},
    {"model.init", &model.init, "Weights to start from: a safetensors file, its index, or a folder.",
     Free, kAll, {}, {}, R"("start.safetensors")"},
    {"model.replace_head", &model.replace_head,
     "Leave the last layer out of model.init, to train on other classes.", Fixed, kNotGpt},
    {"model.freeze", &model.freeze, R"(Modules or parameters not to train, such as "layer1".)", Fixed},

    {"data.format", &data.format, "The kind of data. Required.",
     Fixed, kNoTask, {}, {"npy", "idx", "images", "text", "table"}},
    {"data.path", &data.path, "The folder or file of data, or a pattern of tables. Required.", Free, kNoTask},
    {"data.validation_path", &data.validation_path, "The file, folder or pattern of the validation rows.",
     Free, kTable, {}, {}, R"("val.csv")"},
    {"data.test_path", &data.test_path, "The file, folder or pattern of the test rows.",
     Free, kTable, {}, {}, R"("test.csv")"},
    {"data.label", &data.label, "The column to predict.", Fixed, kTable, {}, {}, R"("label")"},
    {"data.ignore", &data.ignore, "Columns that are not features.", Fixed, kFeatureTable},
    {"data.categorical", &data.categorical, "Columns that hold categories, whatever their values look like.",
     Fixed, kLabelledTable},
    {"data.decimal", &data.decimal,
     "The decimal mark of numbers that have separators between thousands. Unset: either mark, and no separators.",
     Free, kLabelledTable, {}, {".", ","}, R"(",")"},
    {"data.text", &data.text, "The column of text to classify, or without a label to learn as a language.",
     Fixed, kTable, {}, {}, R"("text")"},
    {"data.prompt", &data.prompt, "The column of text that a language model is given.",
     Fixed, kTable, {}, {}, R"("prompt")"},
    {"data.completion", &data.completion, "The column of text that it learns to go on with.",
     Fixed, kTable, {}, {}, R"("completion")"},
    {"data.end_token", &data.end_token, "The token that ends each row's text. Unset: the tokenizer's usual one.",
     Fixed, kLanguageTable, {}, {}, R"("</s>")"},
    {"data.image", &data.image, "The column of the images' file names.", Fixed, kTable, {}, {}, R"("file")"},
    {"data.image_folder", &data.image_folder, "Where those names start. Unset: the table's folder.",
     Free, kImageTable, {}, {}, R"("images")"},
    {"data.target", &data.target, "Classification (cross-entropy) or regression (squared error).",
     Fixed, kTargets, {}, {"class", "value"}},
    {"data.classes", &data.classes, "How many classes. Unset: the largest training label + 1.",
     Fixed, kLabels, {1, 1 << 24}, {}, "10"},
    {"data.class_weights", &data.class_weights,
     R"(Each class's weight in the training loss. "auto" evens out the classes.)",
     Fixed, kClasses, kNotNegative},
    {"data.validation", &data.validation, "The fraction of the training data to hold out.",
     Fixed, kNoTask, kFraction},
    {"data.shuffle", &data.shuffle, "Visit the samples in a new order each epoch.", Fixed},
    {"data.sequence_length", &data.sequence_length, "The most tokens in a sample. Unset: model.context, or 128.",
     Fixed, kText, kWidth, {}, "64"},
    {"data.tokenizer", &data.tokenizer, "A tokenizer.json, its folder, or a name on the Hugging Face hub.",
     Fixed, kText, {}, {}, R"("openai-community/gpt2")"},
    {"data.token_type", &data.token_type, "Of the ids in .bin files. Unset: uint16.",
     Fixed, kTextFiles, {}, {"uint16", "uint32", "int32", "int64"}, R"("uint16")"},
    {"data.channels", &data.channels,
     "1 for grey, 3 for RGB. Unset: 3 for image files and resnet18, else as stored.",
     Fixed, kPixels, {1, 3}, {}, "3"},
    {"data.resize", &data.resize, "Scale images to this shorter side, or to [height, width].",
     Fixed, kPixels, kSide},
    {"data.crop", &data.crop,
     "Cut out this side or [height, width]: anywhere in training, else the centre.",
     Fixed, kPixels, kSide},
    {"data.padding", &data.padding, "Black pixels around a training image, for the crop to move in.",
     Fixed, kPixels, {0, 4096}},
    {"data.flip", &data.flip, "Mirror half of the training images left to right.", Fixed, kPixels},
    {"data.mean", &data.mean, R"(Subtracted from the input: one value, one per channel or feature, or "auto".)",
     Fixed, kPixels},
    {"data.std", &data.std, "Then divides the input, likewise.", Fixed, kPixels, kPositive},
    {"data.skip_bad_files", &data.skip_bad_files, "Name, count and leave out unreadable images.",
     Noted, kFiles},
    {"data.threads", &data.threads, 
     "Loader threads per rank. Unset: up to 8 for a GPU or to decode or resize images, else none.",
     Free, kAll, {0, 256}, {}, "4"},

    {"train.epochs", &train.epochs, "Passes over the data. Unset: 1, or as many as max_steps takes.",
     Noted, kAll, {1, 1e6}, {}, "10"},
    {"train.max_steps", &train.max_steps, "Stop after this many steps, if the epochs last longer.",
     Noted, kAll, kCount, {}, "1000"},
    {"train.batch_size", &train.batch_size, "Samples in a step, over all ranks.",
     Fixed, kAll, {1, 1e9}},
    {"train.accumulate", &train.accumulate, "Micro-batches that each rank splits its share into.",
     Noted, kAll, {1, 1 << 16}},
    {"train.micro_batch_size", &train.micro_batch_size,
     R"(Samples in a micro-batch, which makes dropout the same on any ranks. "auto" cuts a share only if it does not fit into memory. Unset: "auto", unless accumulate is above 1.)",
     Noted, kAll, {1, 1e9}, {}, "16"},
    {"train.seed", &train.seed, "Seeds the weights, the order, the split, augmentation and dropout.",
     Fixed, kAll, kCountOrZero},
    {"train.device", &train.device, R"(Where to compute. "auto" takes a GPU if there is one.)",
     Free, kAll, {}, {"auto", "cpu", "cuda"}},
    {"train.dtype", &train.dtype,
     "The type of the weights and inputs. With bfloat16 the optimizer keeps float32 copies, and BatchNorm stays float32.",
     Fixed, kAll, {}, {"float32", "float64", "bfloat16"}},
    {"train.precision", &train.precision, "Autocast the forward pass. fp16 also scales the loss.",
     Noted, kAll, {}, {"full", "bf16", "fp16"}},
    {"train.tf32", &train.tf32, "Let a GPU multiply and convolve float32 as TF32: faster, less exact.",
     Noted},
    {"train.cudnn_benchmark", &train.cudnn_benchmark, "Let cuDNN time its algorithms and pick the fastest."},
    {"train.deterministic", &train.deterministic,
     "Use only kernels that repeat bit for bit; an operator without one fails."},
    {"train.clip_norm", &train.clip_norm, "Clip the global gradient norm to this.",
     Noted, kAll, kPositive, {}, "1.0"},
    {"train.non_finite", &train.non_finite, "Whether a NaN or infinite gradient ends the job or the step.",
     Noted, kAll, {}, {"stop", "skip"}},
    {"train.label_smoothing", &train.label_smoothing, "Label smoothing of the training loss.",
     Noted, kCrossEntropy, kFraction},
    {"train.sync_batch_norm", &train.sync_batch_norm,
     "BatchNorm over the global batch, not each rank's share. Left out, a job resumes as it began.", Fixed},

    {"optimizer.name", &optimizer.name, "PyTorch's formulas and defaults.",
     Fixed, kAll, {}, {"adamw", "adam", "sgd"}},
    {"optimizer.lr", &optimizer.lr, "The learning rate, at the schedule's peak.",
     Noted, kAll, kNotNegative},
    {"optimizer.momentum", &optimizer.momentum, "Momentum.", Fixed, kSgd, kFraction},
    {"optimizer.nesterov", &optimizer.nesterov, "Nesterov momentum.", Noted, kSgd},
    {"optimizer.betas", &optimizer.betas, "Decay of the two moments.", Noted, kAdam, kFraction},
    {"optimizer.eps", &optimizer.eps, "Added to the denominator.", Noted, kAdam, kPositive},
    {"optimizer.weight_decay", &optimizer.weight_decay, "Unset: 0.01 for adamw, else 0.",
     Noted, kAll, kNotNegative, {}, "0.01"},
    {"optimizer.decay_norms_and_biases", &optimizer.decay_norms_and_biases,
     "Also decay the parameters of fewer than two dimensions.", Fixed},

    {"schedule.name", &schedule.name, "How the learning rate moves after the warm-up.",
     Noted, kAll, {}, {"constant", "cosine", "step"}},
    {"schedule.warmup_steps", &schedule.warmup_steps, "Steps over which it rises in a line.",
     Noted, kAll, kCountOrZero},
    {"schedule.min_lr", &schedule.min_lr, "Where it ends.", Noted, kCosine, kNotNegative},
    {"schedule.every_epochs", &schedule.every_epochs, "Epochs between drops.", Noted, kStep, kCount},
    {"schedule.gamma", &schedule.gamma, "The factor of each drop.", Noted, kStep, kPositive},

    {"eval.every_steps", &eval.every_steps, "Steps between evaluations. Unset: each epoch's end.",
     Noted, kAll, kCount, {}, "500"},
    {"eval.metric", &eval.metric, "The figure that picks the best model and stops early.", Fixed},
    {"eval.goal", &eval.goal, R"(Which way is better. "auto" is max for accuracy, f1, auc and r2, else min.)",
     Fixed, kAll, {}, {"auto", "min", "max"}},
    {"eval.patience", &eval.patience, "Stop after this many evaluations without a new best.",
     Noted, kAll, kCount, {}, "3"},
    {"eval.continuation", &eval.continuation, "The most tokens that predict adds to a line.",
     Free, kLanguage, {0, 1 << 16}},

    {"distributed.backend", &distributed.backend, "How the ranks communicate.",
     Free, kAll, {}, {"auto", "shm", "nccl", "mpi"}},
    {"distributed.bucket_mb", &distributed.bucket_mb, "The size of a gradient bucket, in MiB. Unset: chosen.",
     Free, kAll, {.low = 0, .high = 1 << 20, .open_low = true}, {}, "25"},
    {"distributed.wire", &distributed.wire, "Rounds gradients to this type between the ranks.",
     Noted, kAll, {}, {"exact", "float32", "bfloat16"}},
    {"distributed.shard", &distributed.shard,
     "Split the optimizer over the ranks. Unset: on GPUs and shared memory.", Free, kAll, {}, {}, "true"},
    {"distributed.shares", &distributed.shares,
     "Each rank's part of a batch, in any unit. Empty: equal.", Free, kAll, kNotNegative},
    {"distributed.balance", &distributed.balance, "Give faster ranks more of each batch."},
    {"distributed.verify_replicas", &distributed.verify_replicas,
     "Stop if the ranks' weights come to differ."},
    {"distributed.pin", &distributed.pin, "Pin each rank to its share of the cores."},
    {"distributed.timeout", &distributed.timeout,
     "Seconds to wait for another rank. Unset: ALLSTEP_TIMEOUT, else 600.",
     Free, kAll, {.low = 0, .high = 1e7, .open_low = true}, {}, "600"},

    {"checkpoint.every_steps", &checkpoint.every_steps,
     "Steps between checkpoints. Unset: each epoch's end.", Free, kAll, kCount, {}, "500"},
    {"checkpoint.keep", &checkpoint.keep, "How many of the latest to keep, beside the best.",
     Free, kAll, {1, 1e6}},

    {"output.dir", &output.dir, "Where the results go. Unset: runs/NAME beside NAME.toml.",
     Free, kAll, {}, {}, R"("runs/first")"},
    {"output.log_every", &output.log_every, "Steps between lines of metrics.jsonl.", Free, kAll, kCount},
    {"output.tensorboard", &output.tensorboard, "Also write TensorBoard event files."},
    {"output.callback", &output.callback,
     "FILE.py:NAME or MODULE:NAME, which is called with each line of metrics.jsonl.",
     Free, kAll, {}, {}, R"("track.py:log")"},
    {"output.callback_timeout", &output.callback_timeout,
     "Seconds that the callback may take for a line, and to catch up at the job's end.",
     Free, kAll, {.low = 0, .high = 1e7, .open_low = true}},

    {"task.program", &config.program, "Your own worker, or FILE.py:CLASS. The other keys of [task] are for it to read.",
     Free, kAll, {}, {}, R"("build/my-task")"},
  };
}
// clang-format on

bool Range::contains(double value) const {
  return (open_low ? value > low : value >= low) && (open_high ? value < high : value <= high);
}

std::string Range::describe() const {
  if (std::isinf(low)) return "";
  std::string from = concat(open_low ? "above " : "at least ", low);
  if (std::isinf(high)) return from;
  return concat(from, open_high ? " and below " : " and at most ",
                high == kLargest ? "1e12" : grouped_number(std::llround(high)));
}

void Key::assign(const Entry& entry) const {
  std::visit([&](auto* target) { read_into(*target, entry); }, field);
  if (!within(range, entry.value)) entry.must_be(range.describe());
  if (!choices.empty() && !std::ranges::count(choices, *std::get<std::string*>(field))) {
    entry.must_be(list_choices(choices));
  }
  if (!value()) entry.must_be("a name");
}

std::optional<Literal> Key::value() const {
  return std::visit([](const auto* source) { return to_literal(*source); }, field);
}

std::string Key::describe_type() const {
  if (!choices.empty()) return list_choices(choices);
  // The name of each of Field's alternatives, in their order.
  constexpr std::array<std::string_view, std::variant_size_v<Field>> kTypes{"boolean",
                                                                            "integer",
                                                                            "number",
                                                                            "text",
                                                                            "path",
                                                                            "boolean",
                                                                            "integer",
                                                                            "number",
                                                                            "list of integers",
                                                                            "list of numbers",
                                                                            "list of text",
                                                                            "list of numbers",
                                                                            "table",
                                                                            R"("auto" or integer)"};
  const std::string bounds = range.describe();
  return concat(kTypes[field.index()], bounds.empty() ? "" : ", ", bounds);
}

}  // namespace allstep::trainer
