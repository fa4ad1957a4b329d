#pragma once

#include <allstep/group.h>
#include <allstep/input_error.h>
#include <allstep/settings.h>
#include <allstep/value.h>

#include <any>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>

namespace torch::nn {
class Module;
}

namespace allstep {

/// Training is watched on the validation data, or on the test data if there is none.
enum class Split : std::uint8_t { Train, Validation, Test };

/// What a task is made from. It outlives the task.
struct TaskContext {
  Group group;
  Settings settings;
  at::ScalarType dtype;  ///< Of the model's weights, and so of floating-point inputs.
  /// --input of eval and predict, which the task should take for its test data. Else empty.
  std::filesystem::path input;
};

/// The samples of one micro-batch on one rank.
struct Selection {
  Split split;
  std::vector<std::int64_t> indices;
  /// One for each sample, from train.seed, the epoch and the index. Augmentation that draws from
  /// these alone is the same on any number of ranks, and after a resume.
  std::vector<std::uint64_t> seeds;
  std::int64_t epoch = 0;  ///< From 0 in training; else 0.
};

struct Batch {
  /// Inputs and targets, in any nest. The trainer moves its tensors to the device.
  Value data;
  /// For each loss, what its mean will be over: samples, tokens, boxes. If there are none, training
  /// reads that from the losses' graphs, and evaluation goes by the samples.
  std::vector<double> weights;
  /// The selected samples that are not in `data`, by index, and why. They are named and counted.
  std::map<std::int64_t, std::string> skipped;
  /// Whatever else load() has for compute(). The trainer leaves it alone.
  std::any extra;
  /// How many samples `data` has. The trainer sets it.
  std::int64_t samples = 0;
};

/// A mean over `weight` things, to be reported.
struct Metric {
  std::string name;
  at::Tensor mean;
  double weight = 0;
};

struct Outcome {
  /// Their sum is minimised, and reported as "loss". If the batch has weights, a mean for each.
  std::vector<at::Tensor> losses;
  std::vector<Metric> metrics;
  /// Optional, for a batch without weights: the losses' names, which match them between ranks.
  std::vector<std::string> names;
  /// Optional: what evaluation compares over the whole split. Logits of [rows, classes] with
  /// integer targets of [rows] give "f1" and "auc"; a row with a negative target does not count.
  /// Values with floating-point targets of the same shape give "mae" and "r2".
  at::Tensor outputs;
  at::Tensor targets;
};

/// A model and its data. The trainer does the rest: the loop, checkpoints, resume and reports.
///
/// Throw an InputError for what the user must correct.
class Task {
 public:
  virtual ~Task() = default;

  /// Called once, with the random generator seeded. Build it on the CPU in float32: the trainer
  /// converts and moves it, and switches it between train() and eval().
  virtual std::shared_ptr<torch::nn::Module> build_model() = 0;

  /// 0 for a split that the task does not have.
  virtual std::int64_t size(Split split) const = 0;

  /// What each training sample costs, such as its length. If defined, the ranks split a batch's
  /// cost.
  virtual at::Tensor costs() const { return {}; }

  /// Makes a batch on the CPU. Loader threads call it, several at once.
  virtual Batch load(const Selection& selection) const = 0;

  /// Runs the model, in training and in evaluation.
  virtual Outcome compute(const Batch& batch) = 0;

  /// For allstep predict: named columns, each a tensor or a List with an entry per sample.
  virtual Dict predict(const Batch& /*batch*/) { throw InputError("this task has no predict()"); }

  /// What predictions call a sample, in place of its index.
  virtual std::optional<std::string> name(Split /*split*/, std::int64_t /*index*/) const {
    return std::nullopt;
  }

  /// Whether compute() has collectives like gather_with_grad(). A rank without samples then loads
  /// and computes an empty batch, which it otherwise never does.
  virtual bool collective() const { return false; }

  /// Text that changes when the data does. A job is not resumed on other data.
  virtual std::string fingerprint() const {
    return std::to_string(size(Split::Train)) + " samples";
  }

  /// Writes what belongs beside model.safetensors, such as a vocabulary. Only rank 0 calls it.
  virtual void save_with_model(const std::filesystem::path& /*folder*/) const {}
};

using TaskFactory = std::function<std::unique_ptr<Task>(TaskContext&)>;

/// All of a worker program: the command line and exit codes of allstep-train, for your task.
int run_task(int argc, const char* const* argv, const TaskFactory& make_task);

/// The same for a task that is constructed from a TaskContext&.
template <std::derived_from<Task> YourTask>
int run_task(int argc, const char* const* argv) {
  return run_task(argc, argv,
                  [](TaskContext& context) { return std::make_unique<YourTask>(context); });
}

}  // namespace allstep
