#include "trainer/commands/commands.h"

#include "trainer/config/render.h"
#include "trainer/config/schedule.h"
#include "trainer/loop/agreement.h"
#include "trainer/loop/evaluation.h"
#include "trainer/report/callback.h"

namespace allstep::trainer {

Split held_out_split(TrainerJob& job) {
  const std::string& trained_on = job.config.trained_on;
  if (job.arguments.input.empty() && !trained_on.empty()) {
    std::string data;
    run_on_all(job.group, [&] { data = job.task->fingerprint(); });
    if (data != trained_on) {
      job.console.warn(concat("the data is ", data, ", but the weights were trained on ",
                              trained_on, "; what is held out now may not have been then"));
    }
  }
  for (const Split split : {Split::Test, Split::Validation}) {
    if (job.task->size(split) > 0) return split;
  }
  throw SharedError("this job has no test or validation data; name some with --input");
}

std::optional<Split> watched_split(const TrainerJob& job) {
  const EvalConfig& config = job.config.eval;
  const auto refuse_key = [&](const std::string& key, const std::string& problem) {
    throw SharedError(concat(job.config.document.origin(key), ": ", key, " ", problem));
  };
  if (job.task->size(Split::Train) <= 0) throw SharedError("this job has no training samples");
  const Split split = job.task->size(Split::Validation) > 0 ? Split::Validation : Split::Test;
  if (job.task->size(split) <= 0) {
    if (config.patience) refuse_key("eval.patience", "needs validation data; set data.validation");
    return std::nullopt;
  }
  // One batch shows which metrics the task has, before an epoch is spent.
  if (config.metric != "loss") {
    const Record record = evaluate(job, split, [] { return true; });
    std::vector<std::string> names;
    for (const auto& [name, value] : record.figures) names.push_back(name);
    if (!record.find(config.metric))
      refuse_key("eval.metric",
                 concat("must be one of ", join(names), ", not ", in_quotes(config.metric)));
  }
  return split;
}

void check(TrainerJob& job) {
  if (!job.config.output.callback.empty())
    run_on_rank_zero(job.group, [&] { CallbackProcess::check(job.config); });
  job.load_initial_weights();
  watched_split(job);
  for (const Split split : {Split::Train, Split::Validation, Split::Test}) {
    if (job.task->size(split) == 0) continue;
    for (BatchLoader loader(job, split); !loader.empty();) loader.next();
  }
  evaluate(job, Split::Train, [] { return true; });

  const Schedule schedule(job.config, BatchLoader::training_sampler(job).steps_per_epoch());
  job.console.say(render_resolved(job.config));
  job.console.say(job.config.data_description + "# " + job.describe_sizes());
  job.console.say(
      concat("# ", counted(schedule.steps(), "step"), " in ", counted(schedule.epochs(), "epoch")));
}

void eval(TrainerJob& job) {
  job.load_trained_weights();
  const Record record = evaluate(job, held_out_split(job));
  job.console.say(record.to_json());
}

}  // namespace allstep::trainer
