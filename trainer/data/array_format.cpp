// data.format = "npy" and "idx": an array of inputs and one of targets.
#include <algorithm>
#include <cmath>

#include "common/hash.h"
#include "trainer/data/formats.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

constexpr std::int64_t kMaxSampleValues = 1 << 28;
/// Inputs up to this many values are searched for NaN at the start; larger ones as they are read.
constexpr std::int64_t kSearchedValues = 1 << 25;

struct Arrays {
  Array inputs;
  std::optional<Array> targets;
};

template <typename Real>
void check_finite(const Array& array, std::int64_t row, const Real* values) {
  if (array.type().kind != 'f') return;
  const Real* end = values + array.row_size();
  const Real* bad = std::find_if(values, end, [](Real value) { return !std::isfinite(value); });
  if (bad != end)
    refuse(array.name(), ": sample ", row, " holds ", *bad, " at position ", bad - values);
}

void check_finite(const Array& array) {
  std::vector<double> values(array.row_size());
  for (std::int64_t row = 0; array.type().kind == 'f' && row < array.rows(); ++row) {
    array.read(row, 1, values.data());
    check_finite(array, row, values.data());
  }
}

/// How a row of [H, W], [C, H, W] or [H, W, C] lies in memory.
template <typename Real>
PixelView<Real> as_picture(const Array& inputs, const Real* row = nullptr) {
  const Shape shape = inputs.row_shape();
  if (shape.size() == 2) return {row, 1, shape[0], shape[1], 0, shape[1], 1};
  if (shape.size() != 3) {
    refuse(inputs.name(), " has the shape ", shape_text(inputs.shape()),
           ", but this job's model or ",
           "data keys need images: [N, H, W], [N, C, H, W] or [N, H, W, C]");
  }
  if (shape[2] <= 4 && shape[2] < shape[0]) {
    return {row, shape[2], shape[0], shape[1], 1, shape[1] * shape[2], shape[2]};
  }
  return {row, shape[0], shape[1], shape[2], shape[1] * shape[2], shape[2], 1};
}

Shape input_shape(const Config& config, const Array& inputs) {
  const DataConfig& data = config.data;
  const auto statistics = std::max(std::ssize(data.mean.values), std::ssize(data.std.values));
  const bool per_channel =
      inputs.shape().size() == 4 && statistics > 1 && statistics != inputs.row_size();
  if (!config.model.convolutional() && !per_channel && !data.channels && data.resize.empty() &&
      data.crop.empty() && !data.flip && data.padding == 0) {
    return {inputs.row_size()};
  }
  const auto picture = as_picture<float>(inputs);
  const bool to_rgb = picture.channels == 1 && config.model.name == "resnet18";
  return Transform::picture_shape(data,
                                  {to_rgb ? 3 : picture.channels, picture.height, picture.width});
}

class ArraySource : public Source {
 public:
  ArraySource(const Config& config, const Signature& signature, Arrays arrays)
      : inputs_(std::move(arrays.inputs)),
        targets_(std::move(arrays.targets)),
        transform_(config, signature.input) {
    if (const Shape shape = input_shape(config, inputs_); shape != signature.input) {
      refuse(inputs_.name(), " has samples of the shape ", shape_text(shape),
             ", but the model takes ", shape_text(signature.input));
    }
    if (signature.input.size() == 3) {
      const auto picture = as_picture<float>(inputs_);
      as_stored_ = !transform_.changes_geometry() && picture.column_step == 1 &&
                   picture.channels == signature.input[0];
    }
    if (count_elements(inputs_.shape()) <= kSearchedValues) check_finite(inputs_);
    if (!targets_) return;
    if (config.data.target == "class") {
      check_ids(*targets_, signature.outputs, "label",
                config.data.classes ? ", by data.classes"
                                    : " in the training data; set data.classes to allow more");
    } else if (targets_->row_size() != signature.outputs) {
      refuse(targets_->name(), " has ", counted(targets_->row_size(), "value"),
             " per sample, but the model gives ", signature.outputs);
    } else {
      check_finite(*targets_);
    }
  }

  std::int64_t size() const override { return inputs_.rows(); }

  std::int64_t read(std::int64_t index, Augmentation seed, Slot input, Slot target) const override {
    with_reals(input, [&](auto* out) { read_input(index, seed, out); });
    if (!targets_) return 1;
    if (auto* const* out = std::get_if<std::int64_t*>(&target)) {
      **out = label(index);
    } else {
      with_reals(target, [&](auto* values) { targets_->read(index, 1, values); });
    }
    return 1;
  }

  std::int64_t label(std::int64_t index) const override {
    double value = 0;
    targets_->read(index, 1, &value);
    return static_cast<std::int64_t>(value);
  }

  std::uint64_t fingerprint() const override {
    return detail::mix(inputs_.fingerprint(), targets_ ? targets_->fingerprint() : 0);
  }

 private:
  template <typename Real>
  void read_input(std::int64_t index, Augmentation seed, Real* out) const {
    std::vector<Real> scratch(as_stored_ ? 0 : inputs_.row_size());
    Real* row = as_stored_ ? out : scratch.data();
    inputs_.read_scaled(index, row);
    check_finite(inputs_, index, row);
    as_stored_ ? transform_.normalise(out) : transform_.apply(as_picture(inputs_, row), seed, out);
  }

  Array inputs_;
  std::optional<Array> targets_;
  Transform transform_;
  bool as_stored_ = true;
};

/// Finds the files of a part by their names: train_x.npy, t10k-images-idx3-ubyte.gz.
class Finder {
 public:
  explicit Finder(const DataContext& context)
      : context_(context), npy_(context.config.data.format == "npy") {}

  /// Empty if the folder has no such part.
  Path inputs_in(const Path& folder, const PartNames& part) const {
    Path found;
    for (const auto& entry : list_folder(folder)) {
      const std::string name = lower_case(entry.path().filename());
      const auto matches = [&](const std::string& word) {
        return npy_ ? name == word + "_x.npy" : name.find(word + "-images") != std::string::npos;
      };
      if (is_folder(entry.path()) || std::ranges::none_of(part, matches)) continue;
      if (found.empty()) {
        found = entry.path();
      } else if (!name.ends_with(".gz") || found.extension() == ".gz") {
        refuse(short_path(folder), " holds both ", found.filename().string(), " and ",
               entry.path().filename().string(), "; keep one data set in a folder");
      }
    }
    return found;
  }

  std::string example(const std::string& part) const {
    return npy_ ? part + "_x.npy"
                : concat(part == "test" ? "t10k" : part, "-images-idx3-ubyte, plain or .gz");
  }

  Arrays open(const Path& inputs, bool labelled) const {
    Arrays arrays{open_array(inputs), std::nullopt};
    const std::string& name = arrays.inputs.name();
    if (arrays.inputs.rows() == 0 || arrays.inputs.row_size() == 0) {
      refuse(name, " is empty: its shape is ", shape_text(arrays.inputs.shape()));
    }
    if (arrays.inputs.row_size() > kMaxSampleValues) {
      refuse(name, " has ", counted(arrays.inputs.row_size(), "value"),
             " per sample; the limit is ", grouped_number(kMaxSampleValues));
    }
    if (!labelled) return arrays;
    const Array& targets = arrays.targets.emplace(open_array(targets_beside(inputs)));
    if (targets.rows() != arrays.inputs.rows()) {
      refuse(name, " has ", counted(arrays.inputs.rows(), "sample"), ", but ", targets.name(),
             " has ", grouped_number(targets.rows()));
    }
    const bool classes = context_.config.data.target == "class";
    if (targets.row_size() == 0 || targets.row_size() > (classes ? 1 : kMaxOutputs)) {
      refuse(
          targets.name(), " has the shape ", shape_text(targets.shape()),
          classes
              ? R"(, but labels are [N] or [N, 1]. Take the argmax of one-hot labels, or set data.target = "value" for regression.)"
              : ", which no model can predict");
    }
    return arrays;
  }

 private:
  Array open_array(const Path& file) const {
    return npy_ ? parse_npy(short_path(file), Bytes::map(file))
                : open_idx(file, context_.unpack_folder);
  }

  Path targets_beside(const Path& inputs) const {
    using Change = std::pair<std::string_view, std::string_view>;
    std::string name = inputs.filename();
    for (const auto& [from, to] : {Change("x.npy", "y.npy"),
                                   {"X.npy", "y.npy"},
                                   {"-images", "-labels"},
                                   {"idx3", "idx1"},
                                   {".gz", ""}}) {
      if (const std::size_t at = name.rfind(from); at != std::string::npos)
        name.replace(at, from.size(), to);
    }
    if (inputs.filename() == name || inputs.filename() == name + ".gz") {
      refuse("the name of ", short_path(inputs), " does not tell where its labels are; call it ",
             example("test"));
    }
    const Path plain = inputs.parent_path() / name;
    const Path packed = inputs.parent_path() / (name + ".gz");
    return !npy_ && !is_present(plain) && is_present(packed) ? packed : plain;
  }

  const DataContext& context_;
  bool npy_;
};

std::int64_t count_classes(const Array& labels, std::vector<std::string>& warnings) {
  // A stray label such as 99999 would otherwise make a model with that many outputs.
  const std::int64_t plausible = std::clamp<std::int64_t>(labels.rows(), 256, kMaxOutputs);
  const std::int64_t classes =
      1 +
      check_ids(
          labels, plausible, "label",
          R"( at most. Set data.classes if there are more, or data.target = "value" for regression.)");
  std::vector<bool> seen(classes);
  for (std::int64_t row = 0; row < labels.rows(); ++row) {
    double label = 0;
    labels.read(row, 1, &label);
    seen[static_cast<std::size_t>(label)] = true;
  }
  if (const auto absent = std::count(seen.begin(), seen.end(), false); absent > 0) {
    warnings.push_back(concat(labels.name(), " has labels up to ", classes - 1,
                              ", but no sample of ", counted(absent, "class"), " below that"));
  }
  return classes;
}

}  // namespace

Dataset open_arrays(const DataContext& context) {
  const Config& config = context.config;
  const Path& folder = config.data.path;
  const Finder finder(context);
  const Path inputs = is_folder(folder) ? finder.inputs_in(folder, kTrainNames) : Path();
  if (inputs.empty()) {
    refuse(config.document.origin("data.path"), ": data.path must be a folder with ",
           finder.example("train"), ", and ", short_path(folder), " is not");
  }
  Arrays train = finder.open(inputs, true);
  Dataset data{{input_shape(config, train.inputs), train.targets->row_size()}};
  if (config.data.target == "class") {
    data.signature.outputs =
        config.data.classes ? *config.data.classes : count_classes(*train.targets, data.warnings);
  }
  data.train.source = std::make_shared<ArraySource>(config, data.signature, std::move(train));
  for (const auto& [part, names] :
       {std::pair(&data.validation, &kValidationNames), {&data.test, &kTestNames}}) {
    const Path file = finder.inputs_in(folder, *names);
    if (!file.empty()) {
      part->source = std::make_shared<ArraySource>(config, data.signature, finder.open(file, true));
    } else if (const Path targets = folder / (names->front() + "_y.npy"); is_present(targets)) {
      refuse(short_path(targets), " has no ", finder.example(names->front()), " beside it");
    }
  }
  return data;
}

Dataset open_arrays(const DataContext& context, const Signature& signature, const Path& path,
                    bool labelled) {
  const Finder finder(context);
  const Path inputs = is_folder(path) ? finder.inputs_in(path, kTestNames) : path;
  if (inputs.empty())
    refuse(short_path(path), " has no ", finder.example("test"), "; name the file itself");
  return {.test = {std::make_shared<ArraySource>(context.config, signature,
                                                 finder.open(inputs, labelled))}};
}

}  // namespace allstep::trainer
