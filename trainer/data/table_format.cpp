// data.format = "table": the arrays that the Python package has made of a table's rows.
#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "common/hash.h"
#include "trainer/data/formats.h"
#include "trainer/data/image_listing.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

Array map_rows(const Path& file, char kind, int bytes, std::int64_t row_size) {
  const Bytes content = Bytes::map(file);
  const std::int64_t rows = std::ssize(content.view()) / (bytes * row_size);
  return {short_path(file), content, {{kind, bytes}, {rows, row_size}}};
}

/// Features are stored with one number for each category, and made one-hot as they are read.
class FeatureRows : public Source {
 public:
  FeatureRows(const Path& file, std::vector<std::int64_t> widths)
      : widths_(std::move(widths)), stored_(map_rows(file, 'f', 8, std::ssize(widths_))) {}

  std::int64_t size() const override { return stored_.rows(); }

  std::int64_t read(std::int64_t index, Augmentation /*seed*/, Slot input,
                    Slot /*target*/) const override {
    std::vector<double> values(widths_.size());
    stored_.read(index, 1, values.data());
    with_reals(input, [&]<typename Real>(Real* out) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        if (widths_[i] == 0) *out++ = static_cast<Real>(values[i]);
        for (std::int64_t code = 0; code < widths_[i]; ++code)
          *out++ = static_cast<double>(code) == values[i] ? 1 : 0;
      }
    });
    return 1;
  }

  std::int64_t label(std::int64_t index) const override { return index; }
  std::uint64_t fingerprint() const override { return stored_.fingerprint(); }

 private:
  std::vector<std::int64_t> widths_;
  Array stored_;
};

/// Samples of token ids. Each begins with ids that are given, and a language model predicts the
/// rest.
class TokenRows : public Source {
 public:
  /// Without `with_targets` a sample is only its given ids.
  TokenRows(const Path& stem, std::int64_t room, bool with_targets)
      : ids_(map_rows(stem.native() + ".tokens", 'i', 4, 1)),
        spans_(map_rows(stem.native() + ".spans", 'i', 8, 3)),
        room_(room),
        with_targets_(with_targets) {}

  std::int64_t size() const override { return spans_.rows(); }

  std::optional<std::int64_t> length(std::int64_t index) const override {
    const Span span = span_of(index);
    return with_targets_ ? span.count - 1 : span.given;
  }

  std::int64_t read(std::int64_t index, Augmentation /*seed*/, Slot input,
                    Slot target) const override {
    const Span span = span_of(index);
    std::vector<double> ids(span.count);
    ids_.read(span.first, span.count, ids.data());
    const std::int64_t inputs = with_targets_ ? span.count - 1 : span.given;
    std::fill_n(std::copy_n(ids.begin(), inputs, std::get<std::int64_t*>(input)), room_ - inputs,
                0);
    if (!with_targets_) return 1;
    std::int64_t* targets = std::get<std::int64_t*>(target);
    std::fill_n(targets, room_, kNoToken);
    std::copy(ids.begin() + span.given, ids.end(), targets + span.given - 1);
    return span.count - span.given;
  }

  std::int64_t label(std::int64_t index) const override { return index; }

  std::uint64_t fingerprint() const override {
    return detail::mix(ids_.fingerprint(), spans_.fingerprint());
  }

 private:
  struct Span {
    std::int64_t first;
    std::int64_t count;
    std::int64_t given;
  };

  Span span_of(std::int64_t index) const {
    std::array<double, 3> row{};
    spans_.read(index, 1, row.data());
    return {std::llround(row[0]), std::llround(row[1]), std::llround(row[2])};
  }

  Array ids_;
  Array spans_;
  std::int64_t room_;
  bool with_targets_;
};

/// Gives inputs the labels of a table. What `inputs` has for a sample's class is the number of its
/// row, which stays right when images that cannot be read are left out.
class LabelledRows : public Source {
 public:
  /// `learnt` has what the arrays' numbers stand for, such as the names of the classes.
  LabelledRows(std::shared_ptr<const Source> inputs, std::optional<Array> labels,
               std::string_view learnt)
      : inputs_(std::move(inputs)),
        labels_(std::move(labels)),
        learnt_(detail::stable_hash(learnt)) {}

  std::int64_t read(std::int64_t index, Augmentation seed, Slot input, Slot target) const override {
    std::int64_t row = 0;
    inputs_->read(index, seed, input, &row);
    std::visit([&]<typename T>(T* out) { *out = static_cast<T>(value(index)); }, target);
    return 1;
  }

  std::int64_t label(std::int64_t index) const override { return std::llround(value(index)); }
  std::int64_t size() const override { return inputs_->size(); }
  std::optional<std::int64_t> length(std::int64_t index) const override {
    return inputs_->length(index);
  }
  std::optional<std::string> name(std::int64_t index) const override {
    return inputs_->name(index);
  }

  std::uint64_t fingerprint() const override {
    return detail::mix(detail::mix(inputs_->fingerprint(), learnt_),
                       labels_ ? labels_->fingerprint() : 0);
  }

 private:
  double value(std::int64_t index) const {
    double label = 0;
    if (labels_) labels_->read(inputs_->label(index), 1, &label);
    return label;
  }

  std::shared_ptr<const Source> inputs_;
  std::optional<Array> labels_;
  std::uint64_t learnt_;
};

/// A temporary folder for the commands that must not write into output.dir. Files that are mapped
/// outlive it.
class ScratchFolder {
 public:
  ScratchFolder() {
    std::error_code error;
    std::string name = std::filesystem::temp_directory_path(error) / "allstep-table-XXXXXX";
    if (error || ::mkdtemp(name.data()) == nullptr) {
      refuse("cannot make a folder for the converted table: ",
             error ? error.message() : std::generic_category().message(errno), "; set TMPDIR");
    }
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  /// Collective. The folder of the first rank on this host.
  Path shared(const DataContext& context) const {
    const std::vector<std::string> all = context.pool({path_.native()});
    return *std::ranges::find_if(all, [](const std::string& path) { return is_folder(path); });
  }

 private:
  Path path_;
};

Listing list_images(const ConvertedTable& table, const std::string& split) {
  Listing listing{table.image_folders.at(split)};
  const Bytes file = Bytes::map(table.folder / (split + ".images"));
  for (std::string_view rest = file.view(); !rest.empty();) {
    const std::string name(rest.substr(0, rest.find('\0')));
    rest.remove_prefix(std::min(name.size() + 1, rest.size()));
    listing.pictures.push_back(describe_picture(listing.folder / name, name));
    listing.pictures.back().label = std::ssize(listing.pictures) - 1;
  }
  return listing;
}

std::int64_t count_inputs(const ConvertedTable& table) {
  std::int64_t inputs = 0;
  for (const std::int64_t width : table.widths) inputs += std::max<std::int64_t>(width, 1);
  return inputs;
}

Signature signature_of(const DataContext& context, const ConvertedTable& table) {
  const DataConfig& data = context.config.data;
  Signature signature{.outputs = data.target == "value" ? 1 : std::ssize(table.class_names),
                      .class_names = table.class_names,
                      .label_mean = table.label_mean,
                      .label_std = table.label_std,
                      .table = table.learnt};
  if (data.reads_image_files()) {
    signature.input = Transform::picture_shape(data, first_size(list_images(table, "train")));
  } else if (data.reads_tokens()) {
    signature.input = {*data.sequence_length};
    signature.reads_tokens = true;
    signature.tokenizer = context.tokenizer->fingerprint();
  } else {
    signature.input = {count_inputs(table)};
  }
  if (!data.predicts_tokens()) return signature;
  signature.outputs = context.config.model.vocabulary.value_or(context.tokenizer->size());
  if (signature.outputs < context.tokenizer->size()) {
    refuse(context.config.document.origin("model.vocabulary"),
           ": model.vocabulary must be at least the tokenizer's ", context.tokenizer->size());
  }
  return signature;
}

/// Collective. Nothing if the table has no such split.
std::shared_ptr<const Source> open_split(const DataContext& context, const ConvertedTable& table,
                                         const std::string& split, bool labelled, Dataset& data) {
  const DataConfig& config = context.config.data;
  const Path stem = table.folder / split;
  const auto file = [&](const char* kind) { return Path(stem.native() + kind); };
  std::shared_ptr<const Source> inputs;
  if (is_present(file(".tokens"))) {
    // Predictions for held-out rows go on from the prompt, not from the end of its completion.
    const bool with_targets =
        labelled && config.predicts_tokens() && !(context.predicts && !config.prompt.empty());
    inputs = std::make_shared<TokenRows>(stem, data.signature.input[0], with_targets);
  } else if (is_present(file(".features"))) {
    inputs = std::make_shared<FeatureRows>(file(".features"), table.widths);
  } else if (is_present(file(".images"))) {
    inputs =
        image_source(context, data.signature, list_images(table, split), labelled, data.skipped);
  }
  if (!inputs || config.predicts_tokens()) return inputs;
  return std::make_shared<LabelledRows>(
      inputs, labelled ? std::optional(map_rows(file(".labels"), 'f', 8, 1)) : std::nullopt,
      table.learnt);
}

/// Collective. With `trained`, the model's signature is kept.
Dataset convert_and_open(const DataContext& context, TableRequest request,
                         const Signature* trained) {
  const Config& config = context.config;
  if (config.data.reads_image_files()) require_image_support();
  if (trained) {
    if (trained->table.empty()) refuse("the model in output.dir was not trained on a table");
    if (context.tokenizer) require_trained_tokenizer(context, *trained);
    if (config.data.reads_tokens() && trained->input != Shape{*config.data.sequence_length})
      refuse(
          "the model in output.dir was trained with another data.sequence_length, or not on text");
    request.learnt = trained->table;
  }
  std::optional<ScratchFolder> scratch;
  request.cache =
      context.unpack_folder.empty() ? scratch.emplace().shared(context) : context.unpack_folder;
  request.choose_held_out = [&](std::int64_t rows) { return choose_held_out(config, rows); };
  const ConvertedTable table = context.convert_table(request);

  Dataset data{.signature = trained ? *trained : signature_of(context, table),
               .warnings = table.warnings,
               .description = table.description};
  if (!table.widths.empty() && data.signature.input != Shape{count_inputs(table)})
    refuse("model.json is damaged: its columns do not make the model's inputs");
  for (const auto& [part, split] :
       {std::pair(&data.train, "train"), {&data.validation, "validation"}, {&data.test, "test"}}) {
    part->source = open_split(context, table, split, request.labelled, data);
  }
  if (scratch) context.pool({});  // No rank deletes the arrays before all have mapped them.
  return data;
}

}  // namespace

Dataset open_table(const DataContext& context) {
  return convert_and_open(context, {}, context.trained ? &*context.trained : nullptr);
}

Dataset open_table(const DataContext& context, const Signature& signature, const Path& path,
                   bool labelled) {
  return convert_and_open(context, {.input = path, .labelled = labelled}, &signature);
}

}  // namespace allstep::trainer
