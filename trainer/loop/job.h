#pragma once

#include <allstep/autocast.h>
#include <allstep/task.h>
#include <c10/core/Stream.h>

#include "trainer/config/arguments.h"
#include "trainer/config/config.h"
#include "trainer/report/console.h"
#include "trainer/report/output_folder.h"

namespace allstep::trainer {

class Interpreter;

/// What every command works on: the config, the ranks, the task and its model.
struct TrainerJob {
  /// Collective. Opens the data and builds the model, without model.init. With no factory, the task
  /// is the built-in one, or else the Python one that the config names.
  TrainerJob(Arguments command_line, Config resolved, const Group& ranks,
             const TaskFactory& make_task, const Interpreter* interpreter = nullptr);

  /// Collective. Applies model.init, if it is set.
  void load_initial_weights() const;
  /// Collective. Loads --weights, or else the model that training wrote.
  void load_trained_weights() const;

  /// Covers the forward pass, under train.precision.
  std::optional<Autocast> autocast() const;
  /// Collective. Runs forward passes. Python's tracebacks are long, so if those can raise one, the
  /// ranks agree on it.
  void computing(const std::function<void()>& passes) const;
  /// Whether a training batch's samples reach each other, through BatchNorm or the task's own
  /// collectives. Each micro-batch then needs two, and all ranks take it together.
  bool mixes_samples() const { return syncs_batch_norm || task->collective(); }
  /// data.threads, or its default.
  int loader_threads() const;
  /// "2 ranks on cpu (shm)".
  std::string describe_ranks() const;
  /// "60,000 training and 10,000 test samples; 269,322 parameters".
  std::string describe_sizes() const;

  Arguments arguments;
  Config config;
  Group group;
  OutputPaths paths;
  Console console;
  TaskContext context;
  const Interpreter* python;  ///< Set if the job runs in a Python process.
  /// Brings batches to a device. One serves all passes over the data, since the allocator keeps
  /// freed memory for the stream that used it.
  std::optional<c10::Stream> copy_stream;
  std::unique_ptr<Task> task;
  std::shared_ptr<torch::nn::Module> model;
  bool syncs_batch_norm = false;  ///< The model has such layers, and the config leaves that on.
};

}  // namespace allstep::trainer
