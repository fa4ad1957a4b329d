#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "trainer/config/config.h"
#include "trainer/data/array.h"
#include "trainer/data/signature.h"
#include "trainer/data/table_converter.h"
#include "trainer/data/tokenizer.h"
#include "trainer/data/transform.h"

namespace allstep::trainer {

/// Room for one sample's input or target. Classes and tokens are integers.
using Slot = std::variant<float*, double*, std::int64_t*>;

/// The target at a position of a text sample that holds no token.
inline constexpr std::int64_t kNoToken = -100;

/// A sample's file cannot be read: the error that data.skip_bad_files is about.
class BadFile : public InputError {
 public:
  using InputError::InputError;
};

/// Samples on disk. Several threads may read at once.
class Source {
 public:
  virtual ~Source() = default;

  virtual std::int64_t size() const = 0;
  /// Returns how many predictions the sample asks for: 1, or its tokens. Unlabelled data leaves
  /// the target alone. An InputError names the sample.
  virtual std::int64_t read(std::int64_t index, Augmentation seed, Slot input,
                            Slot target) const = 0;
  /// For a row of a table's text, how many of the input's tokens are not padding.
  virtual std::optional<std::int64_t> length(std::int64_t /*index*/) const { return std::nullopt; }
  /// What the user calls the sample, if it has more than a number.
  virtual std::optional<std::string> name(std::int64_t /*index*/) const { return std::nullopt; }
  /// The sample's class, without reading its input. Only for data with classes.
  virtual std::int64_t label(std::int64_t /*index*/) const { return 0; }
  virtual std::uint64_t fingerprint() const = 0;
};

/// All samples of a source, or some.
struct Part {
  std::shared_ptr<const Source> source;
  std::optional<std::vector<std::int64_t>> rows;

  std::int64_t size() const { return rows ? std::ssize(*rows) : source ? source->size() : 0; }
  std::int64_t row(std::int64_t index) const { return rows ? (*rows)[index] : index; }
};

struct Dataset {
  Signature signature;
  Part train;
  Part validation;
  Part test;
  /// Why each file was left out, under data.skip_bad_files.
  std::vector<std::string> skipped;
  std::vector<std::string> warnings;
  /// For allstep check: comment lines with the type and use of each of a table's columns.
  std::string description;

  /// Differs between data sets, but not between copies of one.
  std::string fingerprint() const;
};

/// What a reader needs besides the config.
struct DataContext {
  const Config& config;
  Path unpack_folder;
  /// The ranks share the work of listing and looking at every image.
  int rank = 0;
  int ranks = 1;
  /// Collective. Joins the ranks' lists.
  std::function<std::vector<std::string>(const std::vector<std::string>&)> pool =
      [](const std::vector<std::string>& mine) { return mine; };
  /// Set if data.tokenizer is.
  std::shared_ptr<const Tokenizer> tokenizer;
  /// Set if --weights is. They may be those of a model of tokens.
  Path weights;
  /// Reads the samples that the first release did, for a job that it began: no image without an
  /// extension, and each passage of a text as a text of its own.
  bool first_rules = false;
  /// Set if the data is a table.
  TableConverter convert_table;
  /// Set if the command uses a model that was trained on a table, whose columns it then keeps.
  std::optional<Signature> trained;
  /// Whether the command is predict.
  bool predicts = false;
};

/// Opens data.path and checks it. Throws an InputError that names the file and the sample.
Dataset open_dataset(const DataContext& context);

/// Opens other data for a trained model, as the test part.
Dataset open_input(const DataContext& context, const Signature& signature, const Path& path,
                   bool labelled);

}  // namespace allstep::trainer
