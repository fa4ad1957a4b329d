#include "trainer/tasks/built_in_task.h"
#include "runtime/api/internal.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/l1_loss.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <span>

#include "trainer/loop/agreement.h"
#include "trainer/tasks/foreign.h"
#include "trainer/tasks/networks.h"

namespace allstep::trainer {
namespace {

using at::Tensor;

bool has_batch_norm(const ModelConfig& model) {
  return model.batch_norm || model.name == "resnet18";
}

/// What samples are read in, and losses computed in.
at::ScalarType wide_type(at::ScalarType type) { return type == at::kBFloat16 ? at::kFloat : type; }

Slot slot(const Tensor& batch, std::int64_t row) {
  const std::int64_t offset = row * batch.stride(0);
  if (batch.scalar_type() == at::kLong) return batch.data_ptr<std::int64_t>() + offset;
  if (batch.scalar_type() == at::kDouble) return batch.data_ptr<double>() + offset;
  return batch.data_ptr<float>() + offset;
}

/// At least 1, since few models take rows without tokens.
std::int64_t longest(const std::vector<std::int64_t>& lengths) {
  return lengths.empty() ? 1 : std::ranges::max(lengths);
}

/// 1 for each real token of the padded rows, and 0 for padding.
Tensor mask_of(const std::vector<std::int64_t>& lengths) {
  return at::arange(longest(lengths)).lt(at::tensor(lengths).unsqueeze(1)).to(at::kLong);
}

at::ScalarType input_type_of(const TrainerJob& job) {
  return job.config.data.reads_tokens() ? at::kLong : job.context.dtype;
}

/// The type and shape of one sample's input or target.
struct Form {
  Shape shape;
  at::ScalarType dtype;

  Tensor batch_of(std::int64_t samples) const {
    Shape sizes = shape;
    sizes.insert(sizes.begin(), samples);
    return at::empty(sizes, wide_type(dtype));
  }
};

/// What classification, regression and language modelling share: the data and the network.
class BuiltInTask : public Task {
 public:
  BuiltInTask(const TrainerJob& job, Dataset data, Form target)
      : job_(job),
        data_(std::move(data)),
        input_{data_.signature.input, input_type_of(job)},
        target_(std::move(target)) {
    if (const std::vector<double>& weights = signature().class_weights; !weights.empty()) {
      class_weights_ = at::tensor(weights).to(job.group.device(), wide_type(job.context.dtype));
    }
  }

  std::shared_ptr<torch::nn::Module> build_model() override {
    const ModelConfig& model = job_.config.model;
    if (!model.python.empty()) {
      network_ = job_.python->make_network(job_, data_.signature);
      return network_.module;
    }
    const auto make = model.name == "mlp"   ? make_mlp
                      : model.name == "cnn" ? make_cnn
                      : model.name == "gpt" ? make_gpt
                                            : make_resnet18;
    const bool spans_ranks =
        job_.config.train.sync_batch_norm && detail::may_have_several_ranks(job_.group);
    const Node root;
    network_ = {root.module(), make(root, {model, data_.signature, spans_ranks})};
    return network_.module;
  }

  std::int64_t size(Split split) const override { return part(split).size(); }

  Batch load(const Selection& selection) const override {
    const Part& samples = part(selection.split);
    const std::int64_t wanted = std::ssize(selection.indices);
    const Tensor inputs = input_.batch_of(wanted);
    const Tensor targets = target_.batch_of(wanted);
    Batch batch;
    double count = 0;
    std::vector<std::int64_t> lengths;
    for (std::int64_t i = 0; i < wanted; ++i) {
      const Augmentation seed =
          selection.split == Split::Train ? Augmentation(selection.seeds[i]) : std::nullopt;
      const std::int64_t row = std::ssize(lengths);
      try {
        const std::int64_t index = samples.row(selection.indices[i]);
        const std::int64_t predictions =
            samples.source->read(index, seed, slot(inputs, row), slot(targets, row));
        count += static_cast<double>(predictions);
        lengths.push_back(samples.source->length(index).value_or(predictions));
      } catch (const BadFile& error) {
        if (!job_.config.data.skip_bad_files)
          refuse(error.what(), ".\nSet data.skip_bad_files = true to go on without it.");
        batch.skipped[selection.indices[i]] = error.what();
      }
    }
    const std::int64_t rows = std::ssize(lengths);
    batch.weights = {
        selection.split == Split::Train && class_weights_.defined()
            ? total_class_weight({targets.const_data_ptr<std::int64_t>(), lengths.size()})
            : count};
    Dict data{{"inputs", trimmed(inputs, lengths).to(input_.dtype)},
              {"targets", config().data.predicts_tokens() ? trimmed(targets, lengths)
                                                          : targets.narrow(0, 0, rows)},
              {"count", count},
              {"lengths", List(lengths.begin(), lengths.end())}};
    if (network_.masked) data.emplace_back("mask", mask_of(lengths));
    batch.data = std::move(data);
    return batch;
  }

  std::optional<std::string> name(Split split, std::int64_t index) const override {
    return part(split).source->name(part(split).row(index));
  }

  bool collective() const override { return network_.collective; }

  std::string fingerprint() const override { return data_.fingerprint(); }

  void save_with_model(const Path& /*folder*/) const override {
    write_file(job_.paths.signature, data_.signature.to_json());
  }

 protected:
  static const Tensor& inputs(const Batch& batch) { return batch.data["inputs"].as<Tensor>(); }
  static const Tensor& targets(const Batch& batch) { return batch.data["targets"].as<Tensor>(); }
  const Signature& signature() const { return data_.signature; }
  const Config& config() const { return job_.config; }

  /// Runs the model, and checks that it gives each of the data's outputs for each sample or token.
  Tensor forward(const Batch& batch) const {
    return forward(inputs(batch), network_.masked ? batch.data["mask"].as<Tensor>() : Tensor());
  }

  Tensor forward(const Tensor& inputs, const Tensor& mask) const {
    if (config().model.python.empty()) return network_.forward(inputs);
    const bool text = config().data.predicts_tokens();
    Shape wanted(inputs.sizes().begin(), inputs.sizes().begin() + (text ? 2 : 1));
    wanted.push_back(signature().outputs);
    // Many models cannot take an empty batch, and only training needs them to.
    if (wanted[0] == 0 && !is_training(*network_.module)) {
      return at::empty(wanted, inputs.options().dtype(job_.context.dtype));
    }
    Tensor outputs = mask.defined() ? network_.masked(inputs, mask) : network_.forward(inputs);
    if (outputs.dim() == 1 && signature().outputs == 1) outputs = outputs.unsqueeze(1);
    // A model may know tokens that the data lacks, but bytes mean nothing to such a model.
    if (text && !signature().reads_bytes && outputs.dim() == 3)
      wanted[2] = std::max(wanted[2], outputs.size(2));
    if (outputs.sizes() != at::IntArrayRef(wanted)) refuse_outputs(inputs, outputs, wanted);
    return outputs;
  }

  /// The outputs in at least float32, whatever autocast or the weights' type made of it.
  Tensor full_precision(const Tensor& outputs) const {
    return outputs.to(wide_type(job_.context.dtype));
  }

  /// Outputs or targets in the units of a table's label, which is scaled for training.
  Tensor in_label_units(const Tensor& values) const {
    if (!config().data.is_table()) return values.detach();
    return values.detach().to(at::kDouble).mul(signature().label_std).add_(signature().label_mean);
  }

  /// Cross-entropy and accuracy over the batch's samples or tokens.
  Outcome score(const Tensor& logits, const Tensor& labels, const Batch& batch) const {
    const bool training = is_training(*network_.module);
    const Tensor loss = at::cross_entropy_loss(
        full_precision(logits), labels, training ? class_weights_ : Tensor(), at::Reduction::Mean,
        kNoToken, training ? job_.config.train.label_smoothing : 0);
    const double count = batch.data["count"].as<double>();
    const Tensor hits = logits.detach().argmax(1).eq(labels).sum(at::kDouble);
    return {{loss}, {{"accuracy", hits.div_(count), count}}};
  }

 private:
  const Part& part(Split split) const {
    return split == Split::Train  ? data_.train
           : split == Split::Test ? data_.test
                                  : data_.validation;
  }

  /// The rows that were read. A table's text is padded only as far as the longest of them.
  Tensor trimmed(const Tensor& batch, const std::vector<std::int64_t>& lengths) const {
    const Tensor rows = batch.narrow(0, 0, std::ssize(lengths));
    const bool is_padded = config().data.is_table() && config().data.reads_tokens();
    return is_padded ? rows.narrow(1, 0, longest(lengths)).contiguous() : rows;
  }

  double total_class_weight(std::span<const std::int64_t> labels) const {
    double total = 0;
    for (const std::int64_t label : labels) total += signature().class_weights[label];
    return total;
  }

  [[noreturn]] void refuse_outputs(const Tensor& inputs, const Tensor& outputs,
                                   const Shape& wanted) const {
    const DataConfig& data = config().data;
    const char* noun = data.predicts_tokens()   ? "token"
                       : data.target == "value" ? "value"
                                                : "class";
    refuse(config().document.origin("model.python"), ": ", config().model.python, " gives ",
           outputs.sizes(), " for inputs of the shape ", inputs.sizes(), ", but data of ",
           counted(signature().outputs, noun), " needs ", shape_text(wanted), ".\n",
           signature().reads_bytes
               ? "The text is read as bytes; for a model of tokens, set data.tokenizer."
               : "Set the number of its outputs in model.arguments.");
  }

  const TrainerJob& job_;
  Dataset data_;
  Form input_;
  Form target_;
  Tensor class_weights_;
  Network network_;
};

class Classification : public BuiltInTask {
 public:
  Classification(const TrainerJob& job, const Dataset& data)
      : BuiltInTask(job, data, {{}, at::kLong}) {}

  Outcome compute(const Batch& batch) override {
    const Tensor logits = forward(batch);
    Outcome outcome = score(logits, targets(batch), batch);
    outcome.outputs = logits;
    outcome.targets = targets(batch);
    return outcome;
  }

  Dict predict(const Batch& batch) override {
    const Tensor logits = full_precision(forward(batch)).cpu();
    const auto [probability, label] = logits.softmax(1).max(1);
    const std::vector<std::string>& classes = signature().class_names;
    List names;
    for (std::int64_t i = 0; !classes.empty() && i < label.size(0); ++i) {
      names.emplace_back(classes[label.const_data_ptr<std::int64_t>()[i]]);
    }
    return {{"class", classes.empty() ? Value(label) : Value(names)},
            {"probability", probability},
            {"logits", logits}};
  }
};

class Regression : public BuiltInTask {
 public:
  Regression(const TrainerJob& job, const Dataset& data)
      : BuiltInTask(job, data, {{data.signature.outputs}, wide_type(job.context.dtype)}) {}

  Outcome compute(const Batch& batch) override {
    const Tensor values = full_precision(forward(batch));
    const Tensor predicted = in_label_units(values);
    const Tensor wanted = in_label_units(targets(batch));
    return {{at::mse_loss(values, targets(batch))},
            {{"mae", at::l1_loss(predicted, wanted), batch.weights[0]}},
            {},
            predicted,
            wanted};
  }

  Dict predict(const Batch& batch) override {
    const Tensor values = in_label_units(full_precision(forward(batch)));
    Dict columns;
    for (std::int64_t i = 0; i < values.size(1); ++i) {
      columns.emplace_back(values.size(1) == 1 ? "value" : concat("value_", i),
                           values.select(1, i));
    }
    return columns;
  }
};

class LanguageModelling : public BuiltInTask {
 public:
  LanguageModelling(const TrainerJob& job, const Dataset& data,
                    std::shared_ptr<const ForeignTokenizer> tokenizer)
      : BuiltInTask(job, data, {data.signature.input, at::kLong}),
        tokenizer_(std::move(tokenizer)) {}

  Outcome compute(const Batch& batch) override {
    return score(forward(batch).flatten(0, 1), targets(batch).flatten(), batch);
  }

  Dict predict(const Batch& batch) override {
    std::vector<Tensor> rows;
    List continuations;
    for (const Value& length : batch.data["lengths"].as<List>()) {
      const Tensor prompt = inputs(batch)[std::ssize(rows)].narrow(0, 0, length.as<std::int64_t>());
      rows.push_back(next_logits(prompt));
      if (tokenizer_ || signature().reads_bytes)
        continuations.emplace_back(rest_of_line(prompt, rows.back()));
    }
    const Tensor logits = at::stack(rows);
    const auto [probability, token] = logits.softmax(1).max(1);
    Dict columns{{"token", token}, {"probability", probability}, {"logits", logits}};
    if (!continuations.empty()) columns.emplace_back("continuation", std::move(continuations));
    return columns;
  }

 private:
  static constexpr std::int64_t kBytes = 256;

  Tensor next_logits(const Tensor& tokens) const {
    return full_precision(forward(tokens.slice(0, -signature().input[0]).unsqueeze(0), {})[0][-1])
        .clone();
  }

  std::string decode(const std::vector<std::int64_t>& ids) const {
    if (tokenizer_) return tokenizer_->decode(ids);
    std::string text;
    for (const std::int64_t id : ids) text += static_cast<char>(id);
    return text;
  }

  /// Continues a prompt, with the likeliest token each time.
  std::string rest_of_line(Tensor tokens, Tensor logits) const {
    const Tensor prompt = tokens.cpu();
    std::vector<std::int64_t> ids(prompt.const_data_ptr<std::int64_t>(),
                                  prompt.const_data_ptr<std::int64_t>() + prompt.numel());
    // What a token reads as may depend on those before it.
    const std::string begun = decode(ids);
    const std::int64_t known = tokenizer_ ? tokenizer_->size() : kBytes;
    std::string text;
    for (std::int64_t added = 0; added < config().eval.continuation; ++added) {
      if (added > 0) logits = next_logits(tokens);
      const Tensor next = logits.slice(0, 0, known).argmax(0, /*keepdim=*/true);
      ids.push_back(next.item<std::int64_t>());
      if (tokenizer_ && tokenizer_->is_special(ids.back())) break;
      const std::string whole = decode(ids);
      text.assign(std::ranges::mismatch(begun, whole).in2, whole.end());
      // A table's text has a token that ends it, and may have several lines.
      const auto end = text.find_first_of("\r\n");
      if (end != std::string::npos && !config().data.is_table()) return text.substr(0, end);
      tokens = at::cat({tokens, next});
    }
    return text;
  }

  std::shared_ptr<const ForeignTokenizer> tokenizer_;
};

/// Collective. data.path, with the samples that the job began with if any rules give those.
Dataset open_training_data(const TrainerJob& job, DataContext context) {
  Dataset data = open_dataset(context);
  const auto differs = [&](const Dataset& other) {
    return job.group.any(!job.config.trained_on.empty() &&
                         other.fingerprint() != job.config.trained_on);
  };
  const std::string& format = job.config.data.format;
  const bool had_other_rules = format == "images" || (format == "text" && context.tokenizer);
  if (!had_other_rules || !differs(data)) return data;
  context.first_rules = true;
  Dataset earlier = open_dataset(context);
  return differs(earlier) ? data : earlier;
}

Dataset open_data(const TrainerJob& job, const std::shared_ptr<const ForeignTokenizer>& tokenizer) {
  const Arguments& arguments = job.arguments;
  DataContext context{
      job.config,
      arguments.command == Command::Train ? job.paths.unpacked : Path(),
      job.group.rank(),
      job.group.size(),
      [&](const std::vector<std::string>& mine) { return gather_texts(job.group, mine); },
      tokenizer,
      arguments.weights};
  context.predicts = arguments.command == Command::Predict;
  context.convert_table = [&](const TableRequest& request) {
    return job.python->convert_table(job, request, tokenizer.get());
  };
  const Path saved = arguments.weights.empty() ? job.paths.signature
                                               : Path(arguments.weights).replace_extension(".json");
  const bool described = saved.filename() == job.paths.signature.filename() && is_present(saved);
  if (arguments.input.empty()) {
    const bool uses_model = context.predicts || arguments.command == Command::Eval;
    if (described && uses_model && job.config.data.is_table())
      context.trained = Signature::load(saved);
    return open_training_data(job, context);
  }
  return open_input(context, described ? Signature::load(saved) : open_dataset(context).signature,
                    arguments.input, /*labelled=*/arguments.command == Command::Eval);
}

}  // namespace

std::unique_ptr<Task> make_built_in_task(TrainerJob& job) {
  std::shared_ptr<const ForeignTokenizer> tokenizer;
  if (!job.config.data.tokenizer.empty())
    run_on_all(job.group, [&] { tokenizer = job.python->open_tokenizer(job); });
  const Dataset data = open_data(job, tokenizer);
  job.config.data_description = data.description;
  std::vector<std::string>& warnings = job.config.warnings;
  warnings.insert(warnings.end(), data.warnings.begin(), data.warnings.end());
  warnings.insert(warnings.end(), data.skipped.begin(), data.skipped.end());
  if (!data.skipped.empty())
    warnings.push_back("skipped " + counted(std::ssize(data.skipped), "bad file"));
  const TrainConfig& train = job.config.train;
  // Such a sample would have a loss, but no weight by which to count it.
  if (train.label_smoothing > 0 &&
      std::ranges::count(job.config.data.class_weights.values, 0) > 0) {
    refuse(job.config.document.origin("data.class_weights"),
           ": data.class_weights must be above 0 with train.label_smoothing");
  }
  if (job.arguments.command == Command::Train && has_batch_norm(job.config.model) &&
      !train.sync_batch_norm && train.batch_size < 2 * job.group.size() * train.accumulate) {
    warnings.emplace_back(
        "BatchNorm gets micro-batches of one sample; raise train.batch_size, or set "
        "train.sync_batch_norm = true");
  }

  if (job.config.data.predicts_tokens())
    return std::make_unique<LanguageModelling>(job, data, tokenizer);
  if (job.config.data.target == "value") return std::make_unique<Regression>(job, data);
  return std::make_unique<Classification>(job, data);
}

}  // namespace allstep::trainer
