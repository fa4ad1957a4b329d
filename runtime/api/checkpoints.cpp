#include <allstep/checkpoints.h>
#include <allstep/gather.h>
#include <allstep/trace.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "collectives/diagnosis.h"
#include "common/deadline.h"
#include "common/text.h"
#include "runtime/api/tracked_states.h"
#include "runtime/checkpoint/resume.h"
#include "runtime/checkpoint/snapshot.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/comm/answers.h"
#include "runtime/comm/comm.h"
#include "runtime/context/training_context.h"
#include "runtime/elastic/admission.h"
#include "runtime/elastic/recovery.h"
#include "runtime/objects/run_on_all.h"
#include "runtime/objects/shared_settings.h"
#include "runtime/verify/verifier.h"

namespace allstep {

namespace fs = std::filesystem;
using detail::concat;
using detail::first_problem;
using detail::run_on_all;
using detail::run_on_rank_zero;
using detail::Seconds;

namespace {

constexpr const char* kRandomName = ".random";
// How long a network file system may take to show one host what another has written.
constexpr Seconds kVisibility{10};
// How long a write may go on failing while the job waits for it.
constexpr Seconds kRetrying{5};
// After so many lost saves in a row the job waits for the next, and so ends if that fails too.
constexpr int kMostLostSaves = 2;

std::function<detail::TrackedValue::Taken()> taking(std::function<Value()> save) {
  return [save = std::move(save)] {
    const Value state = save();
    return detail::TrackedValue::Taken{.state = state, .compared = state};
  };
}

fs::path directory_for(const CheckpointOptions& options) {
  const detail::Verifier* verifier = detail::Verifier::active();
  return verifier != nullptr ? verifier->in_place_of(options.directory) : options.directory;
}

}  // namespace

class Checkpoints::State {
 public:
  State(const Group& group, const CheckpointOptions& options, const Call& call)
      : group_(group),
        directory_(std::make_shared<detail::Directory>(directory_for(options))),
        keep_(options.keep),
        commit_copies_(options.commit_copies),
        snapshot_(group),
        random_(detail::random_state(group)) {
    if (keep_ < 1) throw Error(concat("keep must be at least 1, not ", keep_));
    if (group.joining()) return;
    choose_token(call);
    const fs::path probe = directory_->partial(0, token_);
    run_on_rank_zero(group_, call, [&] {
      directory_->take();
      std::error_code error;
      fs::create_directory(probe, error);
      if (error)
        throw Error(concat("cannot write to ", directory_->path().string(), ": ", error.message()));
    });
    const auto tidy = c10::make_scope_exit([&] {
      if (group_.rank() == 0) detail::Directory::remove(probe);
    });
    run_on_all(group_, call, [&] { check_shared(probe); });
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() { finish_writing(); }

  void finish_writing() {
    if (!writer_) return;
    if (group_.state().is_forked()) return detail::Writer::abandon(std::move(writer_));
    // After an error the peers may be gone, and the job should end quickly.
    const bool failing = std::uncaught_exceptions() > 0;
    const std::string problem = failing ? "" : writer_->wait_for_commit(retrying(), kVisibility);
    writer_.reset();
    if (!problem.empty()) detail::warn("the last checkpoint was not saved: " + problem);
  }

  const Group& group() const { return group_; }
  const detail::Directory& directory() const { return *directory_; }

  void track(const std::string& name, detail::Stateful& object) {
    if (name.empty() || name.front() == '.' || name.find('/') != std::string::npos) {
      throw Error(concat("cannot track \"", name,
                         "\": a name is not empty, has no slash and does not start with a dot"));
    }
    if (std::ranges::count(tracked_, name, &Tracked::first) > 0) {
      throw Error(concat('"', name, "\" is tracked already"));
    }
    tracked_.emplace_back(name, &object);
    object.on_track();
    detail::Admission::describe_tracked(group_, name, object);
  }

  void adopt(const std::string& name, std::unique_ptr<detail::Stateful> object,
             bool optional = false) {
    track(name, *object);
    if (optional) optional_.insert(name);
    owned_.push_back(std::move(object));
  }

  std::optional<std::int64_t> resume(const Call& call) {
    if (group_.joining()) return std::nullopt;
    const detail::Answers::Caller caller(group_.state(), detail::Answers::Caller::Library);
    wait(call);
    run_on_all(group_, call, [&] { directory_->require_same(); });
    const std::optional<std::int64_t> step = detail::resume_latest(
        group_, *directory_, [&](detail::CheckpointReader& stored) { restore(stored, call); },
        call);
    if (step) resumed_step_ = *step;
    return step;
  }

  void save(std::int64_t step, std::optional<double> score, const Call& call) {
    if (step < 0) throw Error(concat("cannot save step ", step, " at ", call.place()));
    // A loop that was taken back over several saves comes to the earlier ones again.
    if (group_.joining() || (recovery_ && step < saved_before_regroup_)) return;
    auto& context = detail::TrainingContext::of(group_.state());
    const auto counted = context.count_deferring_calls(group_.state());
    try {
      start_saving({step, score}, call);
      // If a rank were lost with its part, the best weights or a stopped job would stay unsaved.
      if (recovery_ && (score || context.is_stopping)) finish_save(retrying(), call);
      if (lost_saves_ >= kMostLostSaves) wait(call);
    } catch (const PeerError&) {
      request_ = {step, score};
      if (!context.defers_peer_error()) throw;
    }
    if (trained_apart_.empty()) return;
    wait(call);  // The job ends here, but loses nothing.
    throw Error(concat(std::exchange(trained_apart_, ""),
                       ", so the ranks are not training one model. It has been saved for each "
                       "rank. Train it through a Replica, with the same settings and updates on "
                       "all ranks. If each rank is meant to have its own, use track_per_rank()"));
  }

  void wait(const Call& call) {
    finish_save(retrying(), call);
    if (!problem_.empty())
      throw Error("a checkpoint was not saved: " + std::exchange(problem_, ""));
  }

  void clear(const Call& call) {
    if (group_.joining()) return;
    finish_save(Seconds(0), call);
    problem_.clear();
    run_on_rank_zero(group_, call, [&] {
      directory_->require_same();
      directory_->clear();
    });
    request_.reset();
  }

  int run(const std::function<int()>& loop, const Call& call) {
    if (!group_.state().is_elastic()) return loop();
    if (std::exchange(has_run_, true)) {
      throw Error(concat("run() at ", call.place(),
                         " is the job's second, and a rank that joins can only enter the first: "
                         "put all training into one"));
    }
    const auto after_rank_lost = [&](std::int64_t step) {
      const std::optional<Request> lost = on_reconfigure(call);
      if (!lost || lost->step > step) return;
      save(step, lost->step == step ? lost->score : std::nullopt, call);
    };
    const auto before_exit = [&](std::int64_t step) {
      save(step, std::nullopt, call);
      wait(call);
      if (group_.rank() > 0) return;
      detail::warn(concat("fewer ranks than --min-ranks are left, so the job has saved step ",
                          std::max(step, saved_before_regroup_), " and ends"));
    };
    recovery_.emplace(group_, tracked_,
                      detail::Recovery::Saving{directory_->path(), after_rank_lost, before_exit},
                      commit_copies_, call);
    const auto end = c10::make_scope_exit([&] { recovery_.reset(); });
    return recovery_->run(loop, resumed_step_);
  }

  void commit(std::int64_t step, const Call& call) {
    if (recovery_) return recovery_->commit(step, call);
    if (!group_.state().is_elastic()) return;
    throw Error(concat("commit() at ", call.place(),
                       " is outside run(): put the training loop into a function, and give that to "
                       "the same Checkpoints' run()"));
  }

 private:
  using Tracked = detail::TrackedObjects::value_type;

  struct Request {
    std::int64_t step = 0;
    std::optional<double> score;
  };

  Seconds timeout() const { return group_.state().host().timeout(); }
  Seconds retrying() const { return std::min(kRetrying, timeout() / 2); }

  /// Collective. Ends the save that is under way, and notes in `problem_` why if it has failed.
  void finish_save(Seconds patience, const Call& call) {
    if (const std::optional<Request> lost = on_reconfigure(call); lost && group_.rank() == 0) {
      detail::warn(concat("the checkpoint of step ", lost->step, " was lost with a rank"));
    }
    if (!writer_) return;
    // This rank's deadline then comes before its peers', and says more.
    const auto ask_for_time = [&] {
      if (!writer_->has_ended()) group_.state().host().extend_timeout(kRetrying);
    };
    ask_for_time();
    std::string problem =
        first_problem(group_, writer_->wait_for_file(patience), call.as("checkpoint written"));
    if (problem.empty()) {
      ask_for_time();
      problem = first_problem(group_, writer_->wait_for_commit(patience, timeout() / 2),
                              call.as("checkpoint committed"));
    }
    const bool stuck = writer_->is_stuck();
    writer_.reset();
    if (problem.empty()) {
      lost_saves_ = 0;
      return;
    }
    if (group_.any(stuck, call)) throw Error("a checkpoint was not saved: " + problem);
    if (group_.rank() == 0) detail::Directory::remove(partial_);
    problem_ = problem;
  }

  /// A failed save must not cost the next one, which may be the job's last chance.
  void pass_over_failure() {
    if (problem_.empty()) return;
    if (group_.rank() == 0) {
      detail::warn(concat("the checkpoint of step ", request_->step,
                          request_->score ? ", which has a score," : "",
                          " was not saved: ", problem_));
    }
    problem_.clear();
    ++lost_saves_;
  }

  void choose_token(const Call& call) {
    token_ = broadcast(group_, concat(std::hex, std::random_device()()), 0, call.as("checkpoints"))
                 .as<std::string>();
    saves_ = 0;
  }

  /// Collective if the ranks have changed. Ends the save that the old ones began, and hands the
  /// directory to the new rank 0. Returns the last save that was asked for, if it is not on disk.
  std::optional<Request> on_reconfigure(const Call& call) {
    const int generation = group_.state().connection.generation;
    if (generation == generation_) return std::nullopt;
    problem_ = first_problem(group_, writer_ ? writer_->wait_for_file(Seconds(0)) : problem_, call);
    lost_saves_ = 0;
    const Value mine = request_ ? Tuple{request_->step, request_->score.value_or(NAN)} : Value();
    for (const Value& theirs : gather_each(group_, mine, call.as("the last save"))) {
      if (theirs.is_none() || (request_ && request_->step >= theirs[0].as<std::int64_t>()))
        continue;
      request_ = {theirs[0].as<std::int64_t>(), theirs[1].as<double>()};
    }
    if (request_ && request_->score && std::isnan(*request_->score)) request_->score.reset();
    writer_.reset();  // All receipts that will ever come are there.
    run_on_all(group_, call, [&] { directory_->require_same(); });
    std::int64_t latest = -1;
    run_on_rank_zero(group_, call, [&] {
      directory_->take_over();
      if (const auto steps = directory_->steps(); !steps.empty()) latest = steps[0];
    });
    latest = broadcast(group_, latest, 0, call).as<std::int64_t>();
    choose_token(call);
    generation_ = generation;
    saved_before_regroup_ = latest;
    return request_ && request_->step > latest ? request_ : std::nullopt;
  }

  void start_saving(Request request, const Call& call) {
    const Span span(group_, "checkpoint");
    const std::int64_t step = request.step;
    std::optional<double>& score = request.score;
    finish_save(Seconds(0), call);
    pass_over_failure();
    std::uint64_t names = 0;
    for (const auto& [name, object] : tracked_) names = detail::stable_hash(name + "/", names);
    const Call labelled = call.as(concat("save step ", step, " of objects ", std::hex, names));
    run_on_all(group_, labelled, [&] {
      directory_->require_same();
      if (group_.rank() > 0) return;
      if (const auto steps = directory_->steps(); !steps.empty() && steps[0] > step) {
        throw Error(concat("cannot save step ", step, ": ", directory_->folder(steps[0]).string(),
                           " is later. Call resume() or clear() first"));
      }
    });
    take_snapshot(labelled);
    if (score && !std::isfinite(*score)) score.reset();
    partial_ = directory_->partial(step, concat(token_, '-', ++saves_));
    request_ = request;
    detail::Manifest manifest{.step = step, .score = score, .values = snapshot_.values()};
    writer_ = std::make_unique<detail::Writer>(detail::Writer::Job{.directory = directory_,
                                                                   .tensors = snapshot_.file(),
                                                                   .manifest = std::move(manifest),
                                                                   .partial = partial_,
                                                                   .rank = group_.rank(),
                                                                   .ranks = group_.size(),
                                                                   .keep = keep_,
                                                                   .timeout = timeout()});
  }

  /// Collective. One object at a time, since the next one's collectives must not meet a rank that
  /// has failed.
  void take_snapshot(const Call& call) {
    detail::Comm& group = group_.state();
    detail::SharedSettings& settings = detail::SharedSettings::of(group);
    settings.declare_for_results();
    settings.check(group_, call);
    snapshot_.start();
    trained_apart_.clear();
    for (const Tracked& tracked : tracked_) {
      run_on_all(group_, call, [&] {
        const detail::StateDict state = tracked.second->state_dict(detail::Scope::Checkpoint);
        for (const detail::StateEntry& field : state.fields) {
          if (field.key != detail::kTrainedApartField) continue;
          trained_apart_ = concat("in \"", tracked.first, "\", ", field.value.as<std::string>());
        }
        snapshot_.add(tracked.first, state);
      });
    }
    run_on_all(group_, call, [&] {
      snapshot_.add(kRandomName, random_->state_dict(detail::Scope::Checkpoint));
      snapshot_.finish();
      group.throw_if_failed();
    });
  }

  void check_shared(const fs::path& probe) const {
    for (detail::Deadline deadline(std::min(kVisibility, timeout() / 2)); !fs::exists(probe);) {
      if (deadline.has_passed()) {
        throw Error(concat("rank ", group_.state().global_rank(group_.rank()),
                           " does not see what rank ", group_.state().global_rank(0), " wrote to ",
                           directory_->path().string(),
                           ": checkpoints need a directory that all ranks share"));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    detail::OutputFile(probe / detail::rank_file_name(group_.rank())).write("");
    directory_->require_same();
  }

  /// Collective.
  void restore(detail::CheckpointReader& stored, const Call& call) {
    const auto load = [&](const std::string& name, detail::Stateful& object) {
      if (optional_.contains(name) && !stored.has_object(name)) return;
      run_on_all(group_, call, [&] {
        stored.select(name);
        object.load_state_dict(stored, detail::Scope::Checkpoint);
      });
    };
    // A replica must find the job's own initial_seed(), or it takes that for a later manual_seed().
    // Loading may also draw numbers, so the generators come both first and last.
    load(kRandomName, *random_);
    for (const auto& [name, object] : tracked_) load(name, *object);
    load(kRandomName, *random_);
  }

  Group group_;
  std::shared_ptr<detail::Directory> directory_;
  int keep_;
  std::optional<bool> commit_copies_;
  std::string token_;  ///< Keeps this job's unfinished folders apart from those of a dying one.
  std::int64_t saves_ = 0;
  detail::Snapshot snapshot_;
  std::unique_ptr<detail::Stateful> random_;
  std::vector<std::unique_ptr<detail::Stateful>> owned_;
  detail::TrackedObjects tracked_;
  std::set<std::string> optional_;
  fs::path partial_;
  std::unique_ptr<detail::Writer> writer_;
  std::optional<Request> request_;  ///< Of the last save.
  std::string problem_;  ///< Why that has failed, until it is reported. The same on all ranks.
  std::string trained_apart_;  ///< What the latest snapshot has found to differ between ranks.
  int lost_saves_ = 0;         ///< In a row.

  std::int64_t resumed_step_ = 0;
  int generation_ = group_.state().connection.generation;
  std::int64_t saved_before_regroup_ = -1;
  bool has_run_ = false;
  std::optional<detail::Recovery> recovery_;
};

Checkpoints::Checkpoints(const Group& group, const CheckpointOptions& options, const Call& call)
    : state_(std::make_unique<State>(group, options, call)) {}

Checkpoints::~Checkpoints() = default;

void Checkpoints::finish_writing() { state_->finish_writing(); }

void Checkpoints::track(const std::string& name, detail::Stateful& object) {
  state_->track(name, object);
}

void Checkpoints::track(const std::string& name, std::function<Value()> save,
                        std::function<void(const Value&)> restore) {
  track_value(name, {.take = taking(std::move(save)), .restore = std::move(restore)});
}

void Checkpoints::track_per_rank(const std::string& name, std::function<Value()> save,
                                 std::function<void(const Value&)> restore,
                                 std::function<Value(const std::vector<Value>&)> regroup) {
  detail::TrackedValue tracked{
      .take = taking(std::move(save)), .restore = restore, .per_rank = true};
  if (regroup) {
    tracked.restore_from_all = [restore = std::move(restore), regroup = std::move(regroup)](
                                   const std::vector<Value>& all) { restore(regroup(all)); };
  }
  track_value(name, std::move(tracked));
}

void Checkpoints::track_value(const std::string& name, detail::TrackedValue tracked) {
  const bool optional = tracked.optional;
  state_->adopt(name, detail::value_state(state_->group(), name, std::move(tracked)), optional);
}

void Checkpoints::track_per_sample(const std::string& name, at::Tensor& state, std::int64_t dim) {
  state_->adopt(name, detail::per_sample_state(state_->group(), state, dim));
}

std::optional<std::int64_t> Checkpoints::resume(const Call& call) {
  return state_->resume(call.as("resume"));
}

void Checkpoints::save(std::int64_t step, std::optional<double> score, const Call& call) {
  state_->save(step, score, call);
}

void Checkpoints::wait(const Call& call) { state_->wait(call); }
void Checkpoints::clear(const Call& call) { state_->clear(call.as("clear checkpoints")); }

int Checkpoints::run(const std::function<int()>& loop, const Call& call) {
  return state_->run(loop, call);
}

void Checkpoints::commit(std::int64_t step, const Call& call) { state_->commit(step, call); }

std::optional<fs::path> Checkpoints::best() const {
  const std::optional<std::int64_t> step = state_->directory().best();
  return step ? std::optional(state_->directory().folder(*step)) : std::nullopt;
}

}  // namespace allstep
