#include <allstep/checkpoints.h>
#include <allstep/gather.h>
#include <allstep/trace.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "collectives/diagnosis.h"
#include "common/text.h"
#include "runtime/checkpoint/adapters.h"
#include "runtime/checkpoint/recovery.h"
#include "runtime/checkpoint/stored.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/group/group_state.h"

namespace allstep {

namespace fs = std::filesystem;
using detail::concat;
using detail::Seconds;

namespace {

constexpr const char* kRandomName = ".random";
// How long a network file system may take to show one host what another has written.
constexpr Seconds kVisibility{10};

std::function<detail::TrackedValue::Taken()> taking(std::function<Value()> save) {
  return [save = std::move(save)] {
    const Value state = save();
    return detail::TrackedValue::Taken{.state = state, .compared = state};
  };
}

}  // namespace

class Checkpoints::State {
 public:
  State(const Group& group, const CheckpointOptions& options, const Call& call)
      : group_(group),
        directory_(options.directory),
        keep_(options.keep),
        commit_copies_(options.commit_copies),
        snapshot_(group),
        random_(detail::random_state(group)) {
    if (keep_ < 1) throw Error(concat("keep must be at least 1, not ", keep_));
    if (group.joining()) return;
    choose_token(call);
    const fs::path probe = directory_.partial(0, token_);
    on_first_rank(call, [&] {
      directory_.take();
      std::error_code error;
      fs::create_directory(probe, error);
      if (error)
        throw Error(concat("cannot write to ", directory_.path().string(), ": ", error.message()));
    });
    const auto tidy = c10::make_scope_exit([&] {
      if (group_.rank() == 0) detail::Directory::remove(probe);
    });
    together(call, [&] { check_shared(probe); });
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() { finish_writing(); }

  void finish_writing() {
    if (!writer_) return;
    // After an error the peers may be gone, and the job should end quickly.
    const bool failing = std::uncaught_exceptions() > 0;
    const std::string problem = writer_->wait_for_commit(failing ? Seconds(0) : kVisibility);
    writer_.reset();
    if (!problem.empty() && !failing) detail::warn("the last checkpoint was not saved: " + problem);
  }

  const Group& group() const { return group_; }
  const detail::Directory& directory() const { return directory_; }

  void track(const std::string& name, detail::Stateful& object) {
    if (name.empty() || name.front() == '.' || name.find('/') != std::string::npos) {
      throw Error(concat("cannot track \"", name,
                         "\": a name is not empty, has no slash and does not start with a dot"));
    }
    if (std::ranges::count(tracked_, name, &Tracked::first) > 0) {
      throw Error(concat('"', name, "\" is tracked already"));
    }
    tracked_.emplace_back(name, &object);
  }

  void adopt(const std::string& name, std::unique_ptr<detail::Stateful> object,
             bool optional = false) {
    track(name, *object);
    if (optional) optional_.insert(name);
    owned_.push_back(std::move(object));
  }

  std::optional<std::int64_t> resume(const Call& call) {
    if (group_.joining()) return std::nullopt;
    wait(call);
    List steps;
    on_first_rank(call, [&] { std::ranges::copy(directory_.steps(), std::back_inserter(steps)); });
    steps = broadcast(group_, steps, 0, call).as<List>();

    std::vector<std::string> problems;
    for (const Value& step : steps) {
      std::optional<detail::Stored> stored;
      const std::string problem = open(step.as<std::int64_t>(), stored, call);
      if (!problem.empty()) {
        problems.push_back(problem);
        continue;
      }
      restore(*stored, call);
      // Left in place, the damaged ones would count among the latest, and push sound ones out.
      on_first_rank(call, [&] {
        for (std::size_t index = 0; index < problems.size(); ++index) {
          detail::warn(concat("a checkpoint is damaged, so the job resumes from step ",
                              stored->step(), ": ", problems[index]));
          directory_.set_aside(steps[index].as<std::int64_t>());
        }
      });
      return resumed_step_ = stored->step();
    }
    if (problems.empty()) return std::nullopt;
    throw Error(concat("all checkpoints in ", directory_.path().string(), " are damaged:\n  ",
                       detail::join(problems, "\n  ")));
  }

  void save(std::int64_t step, std::optional<double> score, const Call& call) {
    if (step < 0) throw Error(concat("cannot save step ", step, " at ", call.place()));
    // A loop that was taken back over several saves comes to the earlier ones again.
    if (group_.joining() || (recovery_ && step < saved_before_loss_)) return;
    try {
      start_saving({step, score}, call);
      // The best weights could not be saved a second time, if a rank were lost with its part.
      if (recovery_ && score) wait(call);
    } catch (const PeerError&) {
      request_ = {step, score};
      if (!group_.state().defers_loss()) throw;
    }
  }

  void wait(const Call& call) {
    if (const std::optional<Request> lost = follow_group(call); lost && group_.rank() == 0) {
      detail::warn(concat("the checkpoint of step ", lost->step, " was lost with a rank"));
    }
    if (!writer_) return;
    std::string problem = agree(writer_->wait_for_file(), call.as("checkpoint written"));
    const std::string uncommitted = writer_->wait_for_commit(
        problem.empty() ? group_.state().host().timeout() / 2 : Seconds(0));
    writer_.reset();
    if (problem.empty()) problem = agree(uncommitted, call.as("checkpoint committed"));
    if (problem.empty()) return;
    if (group_.rank() == 0) detail::Directory::remove(partial_);
    throw Error("a checkpoint was not saved: " + problem);
  }

  void clear(const Call& call) {
    if (group_.joining()) return;
    wait(call);
    on_first_rank(call, [&] { directory_.clear(); });
    request_.reset();
  }

  int run(const std::function<int()>& loop, const Call& call) {
    if (!group_.state().is_elastic()) return loop();
    if (std::exchange(has_run_, true)) {
      throw Error(concat("run() at ", call.place(),
                         " is the job's second, and a rank that joins can only enter the first: "
                         "put all training into one"));
    }
    const auto after_loss = [&](std::int64_t step) {
      const std::optional<Request> lost = follow_group(call);
      if (!lost || lost->step > step) return;
      save(step, lost->step == step ? lost->score : std::nullopt, call);
    };
    const auto before_exit = [&](std::int64_t step) {
      save(step, std::nullopt, call);
      wait(call);
      if (group_.rank() > 0) return;
      detail::warn(concat("fewer ranks than --min-ranks are left, so the job has saved step ",
                          std::max(step, saved_before_loss_), " and ends"));
    };
    recovery_.emplace(group_, tracked_, detail::Recovery::Saving{after_loss, before_exit},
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

  void choose_token(const Call& call) {
    token_ = broadcast(group_, concat(std::hex, std::random_device()()), 0, call.as("checkpoints"))
                 .as<std::string>();
    saves_ = 0;
  }

  /// Collective if the ranks have changed. Ends the save that the old ones began, and hands the
  /// directory to the new rank 0. Returns the last save that was asked for, if it is not on disk.
  std::optional<Request> follow_group(const Call& call) {
    const int generation = group_.state().connection.generation;
    if (generation == generation_) return std::nullopt;
    const std::string problem = agree(writer_ ? writer_->wait_for_file() : "", call);
    const Value mine = request_ ? Tuple{request_->step, request_->score.value_or(NAN)} : Value();
    for (const Value& theirs : gather_each(group_, mine, call.as("the last save"))) {
      if (theirs.is_none() || (request_ && request_->step >= theirs[0].as<std::int64_t>()))
        continue;
      request_ = {theirs[0].as<std::int64_t>(), theirs[1].as<double>()};
    }
    if (request_ && request_->score && std::isnan(*request_->score)) request_->score.reset();
    writer_.reset();  // All receipts that will ever come are there.
    std::int64_t latest = -1;
    on_first_rank(call, [&] {
      directory_.take_over();
      if (const auto steps = directory_.steps(); !steps.empty()) latest = steps[0];
    });
    latest = broadcast(group_, latest, 0, call).as<std::int64_t>();
    choose_token(call);
    generation_ = generation;
    saved_before_loss_ = latest;
    if (!problem.empty()) throw Error("a checkpoint was not saved: " + problem);
    return request_ && request_->step > latest ? request_ : std::nullopt;
  }

  void start_saving(Request request, const Call& call) {
    const Span span(group_, "checkpoint");
    const std::int64_t step = request.step;
    std::optional<double>& score = request.score;
    wait(call);
    std::uint64_t names = 0;
    for (const auto& [name, object] : tracked_) names = detail::stable_hash(name + "/", names);
    const Call labelled = call.as(concat("save step ", step, " of objects ", std::hex, names));
    on_first_rank(labelled, [&] {
      if (const auto steps = directory_.steps(); !steps.empty() && steps[0] > step) {
        throw Error(concat("cannot save step ", step, ": ", directory_.folder(steps[0]).string(),
                           " is later. Call resume() or clear() first"));
      }
    });
    take_snapshot(step, labelled);
    if (score && !std::isfinite(*score)) score.reset();
    partial_ = directory_.partial(step, concat(token_, '-', ++saves_));
    request_ = request;
    writer_.emplace(detail::Writer::Job{directory_, snapshot_, partial_, step, score, group_.rank(),
                                        group_.size(), keep_});
  }

  /// Collective. One object at a time, since the next one's collectives must not meet a rank that
  /// has failed.
  void take_snapshot(std::int64_t step, const Call& call) {
    detail::GroupState& group = group_.state();
    group.samplers.declare_for_evaluation();
    group.settings.check(group_, call);
    snapshot_.start(step);
    for (const Tracked& tracked : tracked_) {
      together(call, [&] { snapshot_.add(tracked.first, *tracked.second); });
    }
    together(call, [&] {
      snapshot_.add(kRandomName, *random_);
      group.throw_if_failed();
    });
  }

  /// Collective. The lowest rank's problem, or "" if none has one.
  std::string agree(const std::string& mine, const Call& call) const {
    if (!group_.any(!mine.empty(), call)) return "";
    for (const Value& problem : gather_each(group_, mine, call)) {
      if (!problem.as<std::string>().empty()) return problem.as<std::string>();
    }
    return "";
  }

  /// Collective. Throws on all ranks if `action` does on any: its own exception where it has one.
  void together(const Call& call, const std::function<void()>& action) const {
    std::exception_ptr failure;
    std::string mine;
    try {
      action();
    } catch (const std::exception& error) {
      failure = std::current_exception();
      mine = *error.what() != '\0' ? error.what() : "an error without a message";
    }
    std::string problem;
    try {
      problem = agree(mine, call);
    } catch (const Error&) {
      if (!failure) throw;  // Otherwise the group has failed already, and the first error says why.
    }
    if (failure) std::rethrow_exception(failure);
    if (!problem.empty()) throw Error(problem);
  }

  void on_first_rank(const Call& call, const std::function<void()>& action) const {
    together(call, [&] {
      if (group_.rank() == 0) action();
    });
  }

  void check_shared(const fs::path& probe) const {
    const auto deadline = std::chrono::steady_clock::now() +
                          std::min(kVisibility, group_.state().host().timeout() / 2);
    while (!fs::exists(probe)) {
      if (std::chrono::steady_clock::now() > deadline) {
        throw Error(concat("rank ", group_.state().id_of(group_.rank()), " does not see what rank ",
                           group_.state().id_of(0), " wrote to ", directory_.path().string(),
                           ": checkpoints need a directory that all ranks share"));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    detail::OutputFile(probe / detail::rank_file_name(group_.rank())).write("");
  }

  /// Collective. Returns the damage that any rank finds, or "".
  std::string open(std::int64_t step, std::optional<detail::Stored>& stored,
                   const Call& call) const {
    std::string damage;
    together(call, [&] {
      try {
        stored.emplace(directory_.folder(step), group_.rank(), group_.size());
      } catch (const detail::NewerFormat&) {
        throw;
      } catch (const detail::Unavailable&) {
        throw;
      } catch (const Error& error) {
        damage = error.what();
      }
    });
    damage = agree(damage, call);
    return damage.empty() ? stored->meet(group_, call) : damage;
  }

  /// Collective.
  void restore(detail::Stored& stored, const Call& call) {
    const auto load = [&](const std::string& name, detail::Stateful& object) {
      if (optional_.contains(name) && !stored.has(name)) return;
      together(call, [&] {
        stored.select(name);
        object.load_state(stored);
      });
    };
    for (const auto& [name, object] : tracked_) load(name, *object);
    load(kRandomName, *random_);
  }

  Group group_;
  detail::Directory directory_;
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
  std::optional<detail::Writer> writer_;
  std::optional<Request> request_;  ///< Of the last save.

  std::int64_t resumed_step_ = 0;
  int generation_ = group_.state().connection.generation;
  std::int64_t saved_before_loss_ = -1;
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
