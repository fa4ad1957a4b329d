// data.format = "npy" and "idx": an array of inputs and one of targets.
#include <algorithm>
#include <cmath>

#include "common/hash.h"
#include "trainer/data/array_files.h"
#include "trainer/data/formats.h"

namespace allstep::trainer {
namespace {

constexpr std::int64_t kMaxSampleValues = 1 << 28;
/// Inputs up to this many values are searched for NaN at the start; larger ones as they are read.
constexpr std::int64_t kSearchedValues = 1 << 25;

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

/// Whether the model gets each sample as [C, H, W].
bool takes_pictures(const Config& config, const Array& inputs) {
  const DataConfig& data = config.data;
  if (config.model.convolutional() || data.channels || !data.resize.empty() || !data.crop.empty() ||
      data.flip || data.padding > 0) {
    return true;
  }
  const std::size_t dimensions = inputs.shape().size();
  if (!config.model.python.empty()) {
    const bool bytes = inputs.type().kind == 'u' && inputs.type().bytes == 1;
    return bytes && (dimensions == 3 || dimensions == 4);
  }
  const auto statistics = std::max(std::ssize(data.mean.values), std::ssize(data.std.values));
  return dimensions == 4 && statistics > 1 && statistics != inputs.row_size();
}

Shape input_shape(const Config& config, const Array& inputs) {
  const DataConfig& data = config.data;
  if (!takes_pictures(config, inputs)) {
    const bool flat = config.model.python.empty() || inputs.shape().size() == 1;
    return flat ? Shape{inputs.row_size()} : inputs.row_shape();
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
    if (takes_pictures(config, inputs_)) {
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
    if (!as_stored_) transform_.apply(as_picture(inputs_, row), seed, out);
  }

  Array inputs_;
  std::optional<Array> targets_;
  Transform transform_;
  bool as_stored_ = true;
};

Arrays with_checked_shapes(const Config& config, Arrays arrays) {
  const Array& inputs = arrays.inputs;
  if (inputs.rows() == 0 || inputs.row_size() == 0) {
    refuse(inputs.name(), " is empty: its shape is ", shape_text(inputs.shape()));
  }
  if (inputs.row_size() > kMaxSampleValues) {
    refuse(inputs.name(), " has ", counted(inputs.row_size(), "value"),
           " per sample; the limit is ", grouped_number(kMaxSampleValues));
  }
  if (!arrays.targets) return arrays;
  const Array& targets = *arrays.targets;
  if (targets.rows() != inputs.rows()) {
    refuse(inputs.name(), " has ", counted(inputs.rows(), "sample"), ", but ", targets.name(),
           " has ", grouped_number(targets.rows()));
  }
  const bool classes = config.data.target == "class";
  if (targets.row_size() == 0 || targets.row_size() > (classes ? 1 : kMaxOutputs)) {
    refuse(targets.name(), " has the shape ", shape_text(targets.shape()),
           classes ? ", but labels are [N] or [N, 1]. Take the argmax of one-hot labels, or set "
                     R"(data.target = "value" for regression.)"
                   : ", which no model can predict");
  }
  return arrays;
}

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
  ArrayParts parts = find_arrays(context);
  Arrays train = with_checked_shapes(config, std::move(parts.train));
  Dataset data{{input_shape(config, train.inputs), train.targets->row_size()}};
  if (config.data.target == "class") {
    data.signature.outputs =
        config.data.classes ? *config.data.classes : count_classes(*train.targets, data.warnings);
  }
  data.train.source = std::make_shared<ArraySource>(config, data.signature, std::move(train));
  for (const auto& [part, arrays] :
       {std::pair(&data.validation, &parts.validation), {&data.test, &parts.test}}) {
    if (!*arrays) continue;
    part->source = std::make_shared<ArraySource>(config, data.signature,
                                                 with_checked_shapes(config, std::move(**arrays)));
  }
  return data;
}

Dataset open_arrays(const DataContext& context, const Signature& signature, const Path& path,
                    bool labelled) {
  Arrays arrays = with_checked_shapes(context.config, find_arrays(context, path, labelled));
  return {.test = {std::make_shared<ArraySource>(context.config, signature, std::move(arrays))}};
}

}  // namespace allstep::trainer
