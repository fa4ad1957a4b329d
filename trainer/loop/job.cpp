#include "trainer/loop/job.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "common/cpus.h"
#include "runtime/api/internal.h"
#include "trainer/loop/agreement.h"
#include "trainer/tasks/built_in_task.h"
#include "trainer/tasks/foreign.h"
#include "trainer/tasks/input_watch.h"
#include "trainer/tasks/python_module_proxy.h"
#include "trainer/tasks/weights.h"

namespace allstep::trainer {
namespace {

at::ScalarType scalar_type(const std::string& dtype) {
  return dtype == "float64" ? at::kDouble : dtype == "bfloat16" ? at::kBFloat16 : at::kFloat;
}

std::optional<c10::Stream> side_stream(at::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

/// Collective. Refuses to pass off a task's own data as --input.
void require_input_used(TrainerJob& job, const std::optional<InputWatch>& watch) {
  if (job.task->size(Split::Test) <= 0)
    throw SharedError("the task has no test data, which it should take from --input");
  if (!watch) return;  // A Python task has been checked as it was made.
  if (job.group.any(!watch->is_watching()))
    return job.console.warn("without inotify, nothing checks that the task reads --input");
  bool opened = false;
  run_on_all(job.group, [&] { opened = watch->is_opened_by(*job.task); });
  if (job.group.any(opened)) return;
  throw SharedError(concat("the task never opens --input ", short_path(job.arguments.input),
                           "; it must take context.input as its Test split"));
}

}  // namespace

TrainerJob::TrainerJob(Arguments command_line, Config resolved, const Group& ranks,
                       const TaskFactory& make_task, const Interpreter* interpreter)
    : arguments(std::move(command_line)),
      config(std::move(resolved)),
      group(ranks),
      paths{config.output.dir},
      console(group.rank() == 0 && !group.joining()),
      context{group, Settings(config.document), scalar_type(config.train.dtype), arguments.input},
      python(interpreter),
      copy_stream(side_stream(group.device())) {
  require_same(group, compared_keys(config, arguments));
  // A joiner gets the job's answers to the collectives of a task that the user has written.
  using Caller = detail::Answers::Caller;
  const Caller::Kind author = make_task || config.custom ? Caller::Program : Caller::Library;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  std::optional<InputWatch> watch;
  if (make_task && !arguments.input.empty()) {
    run_on_all(group, [&] { watch.emplace(arguments.input); });
    watch->start();
  }
  run_on_all(group, [&] {
    const Caller caller(group.state(), author);
    generator.set_current_seed(config.train.seed);
    task = make_task       ? make_task(context)
           : config.custom ? python->make_task(*this)
                           : make_built_in_task(*this);
  });
  run_on_all(group, [&] {
    const Caller caller(group.state(), author);
    generator.set_current_seed(config.train.seed);
    model = task->build_model();
    context.settings.reject_unread();
    convert(*model, group.device(), context.dtype);
    freeze(*model, config);
    syncs_batch_norm = config.train.sync_batch_norm && has_batch_norm(*model);
    // Published models come in eval mode.
    if (python) set_training(*model, true);
  });
  if (config.custom) require_same(group, compared_task_keys(config, context.settings.paths()));
  if (config.custom && !arguments.input.empty()) require_input_used(*this, watch);
  for (const std::string& warning : config.warnings) console.warn(warning);
}

void TrainerJob::load_initial_weights() const {
  const Path& file = config.model.init;
  if (file.empty()) return;
  run_on_all(group, [&] {
    if (!is_present(file)) {
      refuse(config.document.origin("model.init"), ": model.init ", short_path(file),
             " does not exist");
    }
    load_weights(*model, read_weights(file), file, config.model.replace_head);
  });
}

void TrainerJob::load_trained_weights() const {
  const Path& file = arguments.weights.empty() ? paths.model : arguments.weights;
  run_on_all(group, [&] {
    if (!is_present(file)) {
      refuse(short_path(file), " does not exist",
             arguments.weights.empty()
                 ? "; train the job to its end, or give --weights a file or a checkpoint's folder"
                 : "");
    }
    load_weights(*model, read_weights(file), file);
  });
}

std::optional<Autocast> TrainerJob::autocast() const {
  const std::string& precision = config.train.precision;
  if (precision == "full") return std::nullopt;
  return std::optional<Autocast>(std::in_place, group.device(),
                                 precision == "bf16" ? at::kBFloat16 : at::kHalf);
}

void TrainerJob::computing(const std::function<void()>& passes) const {
  python ? run_on_all(group, passes) : passes();
}

int TrainerJob::loader_threads() const {
  const DataConfig& data = config.data;
  if (data.threads) return static_cast<int>(*data.threads);
  // On a CPU the model uses all of the rank's cores, so a thread pays only for slow loading.
  const bool on_cpu = group.device().is_cpu();
  if (on_cpu && !data.reads_image_files() && data.resize.empty()) return 0;
  const int cores = detail::usable_cpus();
  return std::clamp(on_cpu ? cores : cores - 1, 1, 8);
}

std::string TrainerJob::describe_ranks() const {
  return concat(counted(group.size(), "rank"), " on ", group.device().type(), " (", group.backend(),
                ")");
}

std::string TrainerJob::describe_sizes() const {
  std::string text = grouped_number(task->size(Split::Train)) + " training samples";
  for (const auto& [split, name] :
       {std::pair(Split::Validation, " for validation"), {Split::Test, " for testing"}}) {
    if (task->size(split) > 0) text += ", " + grouped_number(task->size(split)) + name;
  }
  std::int64_t all = 0;
  std::int64_t frozen = 0;
  for (const at::Tensor& parameter : distinct_parameters(*model)) {
    all += parameter.numel();
    frozen += parameter.requires_grad() ? 0 : parameter.numel();
  }
  return concat(text, "; ", counted(all, "parameter"),
                frozen > 0 ? ", " + grouped_number(frozen) + " frozen" : "");
}

}  // namespace allstep::trainer
