#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "trainer/report/text.h"

namespace allstep::trainer {

/// An integer or "auto", or unset.
struct CountOrAuto {
  std::optional<std::int64_t> count;
  bool automatic = false;
};

// The table in keys.cpp describes every field.

struct ModelConfig {
  std::string name;
  std::string python;
  Literal::Table arguments;
  std::vector<std::int64_t> hidden{256, 256};
  bool batch_norm = false;
  double dropout = 0;
  std::int64_t layers = 4;
  std::int64_t width = 128;
  std::int64_t heads = 4;
  std::int64_t context = 128;
  std::optional<std::int64_t> vocabulary;
  Path init;
  bool replace_head = false;
  std::vector<std::string> freeze;

  bool convolutional() const { return name == "cnn" || name == "resnet18"; }
};

struct DataConfig {
  std::string format;
  Path path;
  Path validation_path;
  Path test_path;
  std::string label;
  std::vector<std::string> ignore;
  std::vector<std::string> categorical;
  std::string decimal;
  std::string text;
  std::string prompt;
  std::string completion;
  std::string end_token;
  std::string image;
  Path image_folder;
  std::string target = "class";
  std::optional<std::int64_t> classes;
  Numbers class_weights;
  double validation = 0;
  bool shuffle = true;
  std::optional<std::int64_t> sequence_length;
  std::string tokenizer;
  std::string token_type;
  std::optional<std::int64_t> channels;
  std::vector<std::int64_t> resize;
  std::vector<std::int64_t> crop;
  std::int64_t padding = 0;
  bool flip = false;
  Numbers mean;
  Numbers std;
  bool skip_bad_files = false;
  std::optional<std::int64_t> threads;

  bool is_table() const { return format == "table"; }
  bool reads_tokens() const {
    return format == "text" || (is_table() && !(text.empty() && prompt.empty()));
  }
  /// Whether the model is a language model.
  bool predicts_tokens() const { return format == "text" || (reads_tokens() && label.empty()); }
  bool reads_image_files() const { return format == "images" || (is_table() && !image.empty()); }
};

struct TrainConfig {
  std::optional<std::int64_t> epochs;
  std::optional<std::int64_t> max_steps;
  std::int64_t batch_size = 128;
  std::int64_t accumulate = 1;
  CountOrAuto micro_batch_size;
  std::int64_t seed = 0;
  std::string device = "auto";
  std::string dtype = "float32";
  std::string precision = "full";
  bool tf32 = false;
  bool cudnn_benchmark = false;
  bool deterministic = false;
  std::optional<double> clip_norm;
  std::string non_finite = "stop";
  double label_smoothing = 0;
  bool sync_batch_norm = true;
};

struct OptimizerConfig {
  std::string name = "adamw";
  double lr = 1e-3;
  double momentum = 0;
  bool nesterov = false;
  std::vector<double> betas{0.9, 0.999};
  double eps = 1e-8;
  std::optional<double> weight_decay;
  bool decay_norms_and_biases = true;
};

struct ScheduleConfig {
  std::string name = "constant";
  std::int64_t warmup_steps = 0;
  double min_lr = 0;
  std::int64_t every_epochs = 30;
  double gamma = 0.1;
};

struct EvalConfig {
  std::optional<std::int64_t> every_steps;
  std::string metric = "loss";
  std::string goal = "auto";
  std::optional<std::int64_t> patience;
  std::int64_t continuation = 64;
};

struct DistributedConfig {
  std::string backend = "auto";
  std::optional<double> bucket_mb;
  std::string wire = "exact";
  std::optional<bool> shard;
  std::vector<double> shares;
  bool balance = false;
  bool verify_replicas = true;
  bool pin = true;
  std::optional<double> timeout;
};

struct CheckpointConfig {
  std::optional<std::int64_t> every_steps;
  std::int64_t keep = 2;
};

struct OutputConfig {
  Path dir;
  std::int64_t log_every = 50;
  bool tensorboard = true;
  std::string callback;
  double callback_timeout = 30;
};

/// A job with every key checked, and the defaults that depend on other keys filled in.
struct Config {
  ModelConfig model;
  DataConfig data;
  TrainConfig train;
  OptimizerConfig optimizer;
  ScheduleConfig schedule;
  EvalConfig eval;
  DistributedConfig distributed;
  CheckpointConfig checkpoint;
  OutputConfig output;
  Path program;

  /// The model and the data are a user's Task, not the built-in ones.
  bool custom = false;
  Document document;
  /// The fingerprint of the data that the saved weights were trained on, if it is known.
  std::string trained_on;
  /// Warnings about keys that are set but have no effect on this job.
  std::vector<std::string> warnings;
  /// Dataset::description of the job's data.
  std::string data_description;
};

Path output_folder_of(const Document& document);

/// Throws an InputError about the first key that is wrong.
Config resolve(Document document, bool custom_task);

}  // namespace allstep::trainer
