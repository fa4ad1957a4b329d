#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trainer/data/array.h"

namespace allstep::trainer {

/// The most classes or tokens.
inline constexpr std::int64_t kMaxOutputs = 1 << 24;

/// What the data settles about the model. It is saved with the weights, so that predicting needs
/// no training data.
struct Signature {
  /// [features], [channels, height, width] or [tokens]; for a Python model, any shape.
  Shape input;
  std::int64_t outputs = 0;  ///< Classes, values, or the size of the vocabulary.
  std::vector<std::string> class_names;
  /// One for each class, or none.
  std::vector<double> class_weights;
  /// What "auto" came to in data.mean and data.std.
  std::vector<double> mean;
  std::vector<double> std;
  /// A model of text has one of these. Older files have neither, and open_input() then decides.
  bool reads_bytes = false;
  bool reads_tokens = false;
  /// The fingerprint of data.tokenizer, or 0.
  std::uint64_t tokenizer = 0;
  /// A table's label, if it is a value, is trained as (label - label_mean) / label_std.
  double label_mean = 0;
  double label_std = 1;
  /// What was learnt about a table's columns, as JSON that only the Python package reads.
  std::string table;

  std::string to_json() const;
  static Signature load(const Path& file);
};

}  // namespace allstep::trainer
