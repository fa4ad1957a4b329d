#include <allstep/gather.h>
#include <allstep/safetensors.h>
#include <allstep/stop_signal.h>
#include <allstep/trace.h>

#include <c10/util/ScopeExit.h>

#include <cmath>
#include <cstdlib>

#include "runtime/api/internal.h"
#include "trainer/commands/commands.h"
#include "trainer/config/render.h"
#include "trainer/config/schedule.h"
#include "trainer/config/trained_job.h"
#include "trainer/loop/agreement.h"
#include "trainer/loop/beginning.h"
#include "trainer/loop/memory.h"
#include "trainer/loop/model_files.h"
#include "trainer/loop/progress.h"
#include "trainer/loop/stopwatch.h"
#include "trainer/loop/train_step.h"
#include "trainer/report/callback.h"
#include "trainer/tasks/weights.h"

namespace allstep::trainer {
namespace {

static_assert(kStoppedExitCode == detail::kSavedCode, "the launcher must know a saved job");

struct JobCheckpoints : Checkpoints {
  using Checkpoints::Checkpoints;
  using Checkpoints::track_value;
};

/// The training loop. Whatever it does after a step follows from `progress_`, so that a job that is
/// resumed from any checkpoint does just what it would have done.
class Training {
 public:
  /// Starts `callback` on rank 0, if the config has one.
  Training(TrainerJob& job, std::optional<CallbackProcess>& callback)
      : job_(job),
        callback_(callback),
        group_(job.group),
        stop_(group_),
        watched_(watched_split(job)),
        sampler_(BatchLoader::training_sampler(job)),
        schedule_(job.config, sampler_.steps_per_epoch()),
        train_step_(job),
        stopwatch_(group_) {}

  /// `initialised` says whether model.init has been applied.
  int run(bool restart, bool initialised) {
    open_folder(restart, initialised);
    if (!group_.joining() && over() && progress_.concluded_step == progress_.step) {
      report_finished();
      return EXIT_SUCCESS;
    }
    if (!group_.joining()) announce();
    if (job_.arguments.trace) start_trace(group_);
    return checkpoints_->run([this] { return go_on(); });
  }

 private:
  /// From `progress_` to the end. With --min-ranks it is called again whenever the ranks change.
  int go_on() {
    // The loader's threads must not read the group while that changes.
    const auto stop_loading = c10::make_scope_exit([this] { loader_.reset(); });
    if (group_.state().connection.generation != first_generation_) follow_ranks();
    const bool ended = loop() && conclude();
    if (!ended) save_and_wait();
    if (job_.arguments.trace) run_on_all(group_, [&] { write_trace(group_, job_.paths.trace); });
    if (const std::string summary = stopwatch_.summary(); !summary.empty()) say(summary);
    if (train_step_.skipped_steps() > 0) {
      job_.console.warn(concat("left out ", counted(train_step_.skipped_steps(), "step"),
                               " whose gradient was not finite"));
    }
    say(ended ? "wrote " + short_path(job_.paths.model)
              : concat("stopped and saved at step ", progress_.step,
                       "; the same command goes on from there"));
    return ended ? EXIT_SUCCESS : kStoppedExitCode;
  }

  void follow_ranks() {
    job_.console.set_speaking(group_.rank() == 0);
    run_on_rank_zero(group_, [&] {
      if (folder_) return folder_->cut_metrics(progress_.metrics_bytes);
      folder_.emplace(OutputFolder::take_over(job_.config));
      folder_->open_logs(progress_.step, progress_.metrics_bytes);
      start_callback();
    });
    note_launches();
    unsaved_ = progress_.step > 0;
    saved_step_ = 0;
    say(concat("going on from step ", progress_.step, " with ", job_.describe_ranks()));
  }

  void say(const std::string& line) { job_.console.say(line); }

  void start_callback() {
    if (job_.config.output.callback.empty()) return;
    callback_.emplace(job_.config, identity_, /*fresh=*/progress_.step == 0);
  }

  void open_folder(bool restart, bool initialised) {
    identity_ = identify_job(job_);
    if (!group_.joining())
      run_on_rank_zero(group_, [&] { folder_.emplace(job_.config, job_.arguments); });
    run_on_all(group_, [&] {
      checkpoints_.emplace(group_,
                           CheckpointOptions{.directory = job_.paths.checkpoints,
                                             .keep = static_cast<int>(job_.config.checkpoint.keep),
                                             .commit_copies = false});
      // First, so that a changed key is named before it makes anything else fail.
      track_progress();
      train_step_.track_in(*checkpoints_);
      if (restart) checkpoints_->clear();
      resume();
    });
    if (group_.joining()) return;
    const bool resumed = progress_.step > 0;
    if (!resumed && !initialised) job_.load_initial_weights();
    if (resumed) identity_["model.init"] = progress_.identity["model.init"];
    progress_.identity = identity_;
    progress_.config = broadcast(group_, render_resolved(job_.config)).as<std::string>();
    for (const std::string& change : changes_) say(change);
    run_on_rank_zero(group_, [&] {
      if (restart) {
        set_aside_changed_model(job_);
        folder_->clear();
      } else if (!resumed && is_present(job_.paths.model)) {
        refuse(short_path(job_.paths.model), " is a finished model, and there is no checkpoint to ",
               "go on from.\nChoose another output.dir, or replace it with --restart.");
      }
    });
    note_launches();
    saved_step_ = progress_.step;
  }

  void note_launches() {
    if (!group_.any(job_.arguments.restart)) return;
    const std::vector<std::string> launches = launches_of(group_);
    run_on_rank_zero(group_, [&] { folder_->note(launches); });
  }

  void track_progress() {
    const auto take = [this] {
      progress_.shares = sampler_.partitioner()->measured_shares();
      const Value state = progress_.to_value();
      return detail::TrackedValue::Taken{.state = state, .compared = state};
    };
    const auto restore = [this](const Value& saved) {
      progress_ = Progress::from_value(saved);
      sampler_.partitioner()->restore_shares(progress_.shares);
      changes_ = check_resumable(job_.config, progress_.identity, identity_);
    };
    const auto keep = [this] { return [this, kept = progress_] { progress_ = kept; }; };
    checkpoints_->track_value(kProgressName, {.take = take, .restore = restore, .keep = keep});
  }

  void resume() {
    try {
      checkpoints_->resume();
    } catch (const InputError&) {
      throw;
    } catch (const PeerError&) {
      throw;
    } catch (const Error& error) {
      refuse(error.what(), "\nChoose another output.dir, or start over with --restart.");
    }
  }

  void announce() {
    run_on_rank_zero(group_, [&] {
      folder_->open_logs(progress_.step, progress_.metrics_bytes);
      start_callback();
    });
    say(concat(job_.describe_ranks(), "; ", job_.describe_sizes()));
    if (progress_.step > 0) {
      say(concat(progress_.concluded_step == progress_.step ? "extending" : "resuming",
                 " the job from step ", progress_.step, " to step ", schedule_.steps()));
    }
  }

  void report_finished() {
    bool lacks_model = false;
    run_on_rank_zero(group_, [&] {
      set_aside_changed_model(job_);
      lacks_model = !has_model_files(job_);
      start_callback();  // For the lines that it has missed.
    });
    if (group_.any(lacks_model)) {
      if (ends_with_earlier_weights()) load_best_weights();
      write_model();
      say(concat("wrote ", short_path(job_.paths.model), " again"));
    }
    run_on_rank_zero(group_, [&] { remove_unpacked(job_.paths.unpacked); });
    say(concat("the job in ", short_path(job_.paths.folder), " has already finished, at step ",
               progress_.step, ".\nRaise ",
               out_of_patience() ? "eval.patience" : "train.epochs or train.max_steps",
               " to extend it, or start over with --restart."));
  }

  bool out_of_patience() const {
    const std::optional<std::int64_t>& patience = job_.config.eval.patience;
    return patience && progress_.evaluations_since_best >= *patience;
  }

  bool over() const { return progress_.step >= schedule_.steps() || out_of_patience(); }

  /// Returns false if a signal stopped the job.
  bool loop() {
    for (;; take_step()) {
      log_if_due();
      // Before the evaluation, which may be long. The write goes on beside it.
      if (schedule_.saves(progress_.step) || over()) save_step_once();
      if (!evaluate_if_due()) return false;
      if (over()) return true;
      if (stop_.requested()) return false;
      if (progress_.best_step == progress_.step) save();
    }
  }

  void take_step() {
    stopwatch_.start();
    const std::int64_t per_epoch = schedule_.steps_per_epoch();
    if (!loader_ || loader_->empty()) {
      loader_.emplace(job_, sampler_, progress_.step / per_epoch, progress_.step % per_epoch);
    }
    const std::int64_t samples_before = loader_->samples_passed();
    const double learning_rate = schedule_.learning_rate(progress_.step);
    const Share share = saving_on_failure([&] { return loader_->next(); });
    train_step_.run(share, learning_rate);
    stopwatch_.stop(loader_->samples_passed() - samples_before, share.seconds_waited);
    ++progress_.step;
    unsaved_ = true;
    progress_.log_due = schedule_.logs(progress_.step);
    checkpoints_->commit(progress_.step);

    if (!job_.console.wants_status()) return;
    const std::optional<double> loss = train_step_.recent_loss();
    job_.console.show({schedule_.epoch_of(progress_.step), schedule_.epochs(), progress_.step,
                       schedule_.steps(), loss ? loss : logged_loss_,
                       stopwatch_.samples_per_second(),
                       stopwatch_.seconds_for(schedule_.steps() - progress_.step)});
  }

  /// Saves the job before it ends on a sample that cannot be read.
  template <typename Action>
  std::invoke_result_t<Action> saving_on_failure(const Action& action) {
    try {
      return action();
    } catch (const SharedError&) {
      save_and_wait();
      throw;
    }
  }

  void log_if_due() {
    if (!std::exchange(progress_.log_due, false)) return;
    Record record = train_step_.meter().total();
    train_step_.meter().reset();
    train_step_.check_finite(record.figures[0].second);
    if (record.samples == 0) record.figures[0].second = NAN;
    logged_loss_ = record.figures[0].second;
    progress_.add_loss(record.figures[0].second, record.samples);
    record.figures.emplace_back("lr", schedule_.learning_rate(progress_.step - 1));
    record.figures.emplace_back("samples_per_second", stopwatch_.lap_samples_per_second());
    log("train", record);
    if (!watched_ && schedule_.evaluates(progress_.step)) say(heading() + training_loss());
  }

  void log(const char* event, Record record) {
    record.event = event;
    record.epoch = schedule_.epoch_of(progress_.step);
    record.step = progress_.step;
    run_on_rank_zero(group_, [&] {
      if (const auto problem = folder_->log(record)) job_.console.warn(*problem);
    });
    if (group_.state().is_elastic()) share_metrics_bytes();
  }

  void share_metrics_bytes() {
    progress_.metrics_bytes =
        broadcast(group_, folder_ ? folder_->metrics_bytes() : 0).as<std::int64_t>();
  }

  std::string heading() const {
    return concat("epoch ", schedule_.epoch_of(progress_.step), ", step ", progress_.step, ": ");
  }

  /// The mean training loss since the last call, as text.
  std::string training_loss() { return "train loss " + rounded_number(progress_.take_loss()); }

  /// Evaluates, logs and says the result. Nothing if a signal cut it short.
  std::optional<Record> measure(Split split, const char* event) {
    bool stopped = false;
    const auto enough = [&] { return stopped = stop_.requested(); };
    Record record = evaluate(job_, split, enough);
    if (stopped) return std::nullopt;
    log(event, record);
    say(concat(heading(), progress_.loss_samples > 0 ? training_loss() + "; " : "", event, " on ",
               counted(record.samples, "sample"), ": ", record.figures_text()));
    return record;
  }

  /// Returns false if a signal cut the evaluation short. The job then evaluates when it is resumed.
  bool evaluate_if_due() {
    if (!watched_ || !schedule_.evaluates(progress_.step) ||
        progress_.evaluated_step == progress_.step)
      return true;
    const auto record = saving_on_failure([&] { return measure(*watched_, "eval"); });
    if (!record) return false;
    const double* figure = record->find(job_.config.eval.metric);
    progress_.add_score(!figure ? NAN : job_.config.eval.goal == "max" ? -*figure : *figure);
    unsaved_ = true;
    checkpoints_->commit(progress_.step);  // If a rank dies now, do not evaluate again.
    return true;
  }

  void save() {
    if (!std::exchange(unsaved_, false)) return;
    const Span span(group_, "checkpoint");
    train_step_.check_finite(train_step_.meter().total().figures[0].second);
    run_on_rank_zero(group_, [&] { folder_->check_still_ours(); });
    share_metrics_bytes();
    const bool best = progress_.best_step == progress_.step;
    run_on_all(group_, [&] {
      checkpoints_->save(progress_.step, best ? std::optional(progress_.best_score) : std::nullopt);
    });
  }

  /// Saves unless this step is saved already: a job that resumes redoes what came after that save.
  void save_step_once() {
    if (std::exchange(saved_step_, progress_.step) != progress_.step) save();
  }

  void save_and_wait() {
    save();
    run_on_all(group_, [&] { checkpoints_->wait(); });
  }

  bool ends_with_earlier_weights() const {
    return job_.config.eval.patience && progress_.best_step > 0 &&
           progress_.best_step != progress_.step;
  }

  void load_best_weights() {
    run_on_all(group_, [&] {
      checkpoints_->wait();
      const std::optional<Path> best = checkpoints_->best();
      // If the best checkpoint has been deleted, the best that is left on disk is a worse one.
      if (!best || best->filename() != detail::checkpoint_name(progress_.best_step))
        refuse("the best checkpoint, of step ", progress_.best_step,
               ", is gone; unset eval.patience to end with the last weights");
      load_weights(*job_.model, read_weights(*best), *best);
    });
  }

  void write_model() {
    run_on_rank_zero(group_, [&] {
      folder_->check_still_ours();
      write_model_files(job_, {progress_.config, progress_.identity["data.path"]});
    });
  }

  /// The checkpoint that marks the job as finished comes last, so a crash repeats all of this.
  /// Returns false if a signal stopped the job.
  bool conclude() {
    loader_.reset();
    save_step_once();
    // A job that died between its model and its first checkpoint could go on only with --restart.
    try {
      run_on_all(group_, [&] { checkpoints_->wait(); });
    } catch (const SharedError&) {
      write_model();
      throw;
    }
    if (out_of_patience()) {
      say(concat("stopping early: no better ", job_.config.eval.metric, " in ",
                 counted(progress_.evaluations_since_best, "evaluation")));
    }
    NamedTensors latest;
    // An extended job goes on from its latest weights, to which the optimizer's state belongs. So
    // does one that loses a rank here.
    const auto put_back = [&] {
      if (!latest.empty()) load_weights(*job_.model, latest, job_.paths.checkpoints);
    };
    bool stopped = false;
    try {
      if (ends_with_earlier_weights()) {
        for (const auto& [name, tensor] : state_dict(*job_.model))
          latest.emplace_back(name, tensor.detach().clone());
        load_best_weights();
        say(concat("taking the best weights, of step ", progress_.best_step));
      }
      write_model();
      if (watched_ == Split::Validation && job_.task->size(Split::Test) > 0)
        stopped = !measure(Split::Test, "test");
    } catch (const PeerError&) {
      put_back();
      throw;
    }
    put_back();
    if (stopped) return false;
    run_on_rank_zero(group_, [&] { folder_->flush(); });
    progress_.concluded_step = progress_.step;
    unsaved_ = true;
    save_and_wait();
    run_on_rank_zero(group_, [&] { remove_unpacked(job_.paths.unpacked); });
    return true;
  }

  TrainerJob& job_;
  std::optional<CallbackProcess>& callback_;
  const Group& group_;
  StopSignal stop_;
  std::optional<Split> watched_;
  DistributedSampler sampler_;
  Schedule schedule_;
  TrainStep train_step_;
  Stopwatch stopwatch_;
  Progress progress_;
  Identity identity_;                   ///< Of this process's config and data.
  std::vector<std::string> changes_;    ///< How the config differs from the resumed job's.
  std::optional<OutputFolder> folder_;  ///< On rank 0.
  std::optional<JobCheckpoints> checkpoints_;
  std::optional<BatchLoader> loader_;
  std::optional<double> logged_loss_;
  bool unsaved_ = false;
  std::int64_t saved_step_ = 0;
  int first_generation_ = group_.state().connection.generation;
};

}  // namespace

int train(TrainerJob& job) {
  require_room_to_train(job);
  if (!job.config.output.callback.empty() && !job.group.joining())
    run_on_rank_zero(job.group, [&] { CallbackProcess::require_file(job.config); });
  const bool restart = starts_over(job);
  // A job that has a checkpoint no longer needs the file that it began with.
  const bool may_resume = !restart && is_present(job.paths.checkpoints);
  const bool initialise = job.group.any(is_present(job.config.model.init) || !may_resume);
  if (initialise) job.load_initial_weights();
  std::optional<CallbackProcess> callback;
  const int code = Training(job, callback).run(restart, initialise);
  // After the last collective, so that no other rank waits for the callback.
  if (code == EXIT_SUCCESS && callback && !callback->finish())
    job.console.warn("output.callback's process has failed; the same command gives it the rest");
  return code;
}

}  // namespace allstep::trainer
