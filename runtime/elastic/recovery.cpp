#include "runtime/elastic/recovery.h"

#include <allstep/checkpoints.h>
#include <allstep/gather.h>
#include <allstep/replica.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "common/exit_codes.h"
#include "common/text.h"
#include "runtime/base/change_tensors.h"
#include "runtime/base/generators.h"
#include "runtime/data/samplers_in_use.h"
#include "runtime/elastic/admission.h"
#include "runtime/objects/message.h"
#include "runtime/replica/replica_state.h"

namespace allstep::detail {
namespace {

static_assert(kTooFewRanksExitCode == kTooFewRanksCode, "the launcher must know such a job");

// What a rank tells the others at a commit.
constexpr std::uint64_t kJoinerWaits = 1;
constexpr std::uint64_t kNeedsCopy = 2;

std::int64_t number_in(const Value& fields, const char* key) {
  return fields[key].as<std::int64_t>();
}

std::string joined_names(const TrackedObjects& objects) {
  std::vector<std::string> names;
  for (const auto& [name, object] : objects) names.push_back(name);
  return join(names);
}

/// The state that all ranks have alike, as this one sees it. The tensors are the objects' own.
Value whole_state(const TrackedObjects& objects) {
  List state;
  for (const auto& [name, object] : objects)
    state.push_back(StateCopy::as_value(object->state_dict(Scope::Copy)));
  return state;
}

void load_whole_state(const Value& state, const TrackedObjects& objects, std::int64_t step) {
  for (std::size_t index = 0; index < objects.size(); ++index) {
    StateCopy(state[index], step).load_into(*objects[index].second, Scope::Copy);
  }
}

std::int64_t seed_of_generator() { return static_cast<std::int64_t>(initial_seed()); }

}  // namespace

struct Recovery::Report {
  explicit Report(const Value& fields)
      : status(static_cast<RecoveryStatus>(number_in(fields, "status"))),
        point(number_in(fields, "point"), number_in(fields, "generation")),
        complete(fields["complete"].as<bool>()),
        place(number_in(fields, "place")),
        part(fields["part"].as<std::string>()),
        part_changed(fields["part changed"].as<bool>()) {}

  RecoveryStatus status;
  std::pair<std::int64_t, std::int64_t> point;
  bool complete;
  std::int64_t place;
  std::string part;
  bool part_changed;
};

Recovery::Recovery(const Group& group, TrackedObjects objects, Saving saving,
                   std::optional<bool> copies, const Call& call)
    : group_(group),
      objects_(std::move(objects)),
      saving_(std::move(saving)),
      call_(call.as("recovery")),
      names_(joined_names(objects_)),
      parts_(group, objects_),
      chooses_(!copies),
      copies_(copies),
      place_(group.rank()) {
  for (const auto& [name, object] : objects_) {
    const auto* replica = dynamic_cast<const Replica*>(object);
    const auto is_known = [&](const ReplicaRollback& known) {
      return &known.replica() == replica->state().get();
    };
    if (replica == nullptr || std::ranges::any_of(replicas_, is_known)) continue;
    if (&replica->group().state() != &group.state()) {
      throw Error(concat("at ", call.place(), ", the replica \"", name,
                         "\" is of another group than the job's, so it cannot outlive a rank: "
                         "run without --min-ranks"));
    }
    replica->state()->require_between_steps("run()", call);
    replicas_.emplace_back(*replica->state(),
                           [this](const Call& update) { before_update(update); });
  }
  if (replicas_.empty()) {
    throw Error(concat("run() at ", call.place(),
                       " recovers what is tracked, and no Replica is: call track() first"));
  }
}

Recovery::~Recovery() { TrainingContext::of(group_.state()).peer_errors_to_defer = 0; }

int Recovery::run(const std::function<int()>& loop, std::int64_t step) {
  std::vector<std::function<void()>> modes;
  modes.reserve(replicas_.size());
  for (const ReplicaRollback& replica : replicas_)
    modes.push_back(replica.replica().model.module().keep_modes());
  Admission::describe(group_, {{"what is tracked", names_}});
  Admission::of(group_).enter(group_, saving_.directory, call_.as("the start of run()"));
  bool started = group_.state().is_joining();
  if (started) {
    if (!recover({})) return kTooFewRanksCode;
  } else {
    // A rank that is lost before this exchange has ended takes its part of the state with it.
    point_.step = step;
    set_point(step, parts_.take());
    parts_.exchange(point_.parts[point_.place], 0, call_);
    complete_point();
  }
  while (true) {
    std::exception_ptr failure;
    try {
      // A rank that is past this knows that all can recover.
      if (!std::exchange(started, true)) group_.barrier(call_.as("run() that tracks " + names_));
      const int result = loop();
      group_.barrier(call_.as("the end of run()"));
      return result;
    } catch (const std::exception&) {
      failure = cause_of_interruption();
    }
    if (!recover(failure)) return kTooFewRanksCode;
    for (const auto& put_back : modes) put_back();
  }
}

void Recovery::commit(std::int64_t step, const Call& call) {
  if (step < point_.step) {
    throw Error(concat("commit(", step, ") at ", call.place(), " comes after step ", point_.step,
                       ": the function given to run() must go on from the tracked state, such as "
                       "replica.steps, each time it is called"));
  }
  std::int64_t steps = 0;
  bool accumulating = false;
  for (ReplicaRollback& replica : replicas_) {
    replica.replica().require_between_steps("commit()", call);
    replica.confirm_results();
    steps += replica.steps_since_point();
    accumulating = accumulating || replica.has_unapplied_gradients();
  }
  TrainingContext& context = TrainingContext::of(group_.state());
  context.peer_errors_to_defer = 0;
  context.is_stopping = false;
  if (accumulating) return;  // A point holds no gradients, so the one before must serve.

  const std::string part = parts_.take();
  const std::uint64_t own = (group_.state().membership().joiner_waits() ? kJoinerWaits : 0) |
                            (chooses_ && needs_copy(part) ? kNeedsCopy : 0);
  calls_at_update_.reset();
  // While the old point serves, it is kept until the new one has every rank's part.
  const bool keeps_point = can_go_back();
  if (!keeps_point) set_point(step, part);
  const std::uint64_t all = parts_.exchange(part, own, call.as("commit"));
  if (chooses_ && steps > 0) copies_ = copies_ == true || (all & kNeedsCopy) != 0;
  if (keeps_point) {
    set_point(step, part);
  } else if (copies_ == true) {
    copy_objects();
  }
  complete_point();
  admitting_ = (all & kJoinerWaits) != 0;
  if (admitting_) throw Error("a rank joins the job: let this exception reach run()");
}

void Recovery::before_update(const Call& call) {
  if (parts_.exist()) parts_.exchange(parts_.take(), 0, call.as("before the update"));
  if (!calls_at_update_) calls_at_update_ = interrupting_calls();
}

std::uint64_t Recovery::interrupting_calls() const {
  return group_.state().calls() - TrainingContext::of(group_.state()).deferring_calls;
}

bool Recovery::needs_copy(const std::string& own_part) const {
  const ReplicaRollback& replica = replicas_.front();
  if (replicas_.size() > 1 || replica.steps_since_point() > 1 || replica.updates_since_point() > 1)
    return true;
  return calls_at_update_ &&
         (calls_at_update_ != interrupting_calls() || own_part != parts_.table()[place_]);
}

bool Recovery::can_go_back() {
  return point_.copy || std::ranges::none_of(replicas_, &ReplicaRollback::has_other_weights);
}

void Recovery::set_point(std::int64_t step, std::string own_part) {
  ++point_.number;
  point_.generation = group_.state().connection.generation;
  if (step > point_.step) point_.stride = step - point_.step;
  point_.step = step;
  point_.parts = parts_.table();
  point_.parts.resize(std::max<std::size_t>(point_.parts.size(), place_ + 1));
  point_.place = place_;
  point_.part_changed = own_part != point_.parts[place_];
  point_.parts[place_] = std::move(own_part);
  point_.complete = false;
  copy_objects();
}

void Recovery::copy_objects() {
  point_.objects.resize(objects_.size());
  for (std::size_t index = 0; index < objects_.size(); ++index) {
    point_.objects[index].copy(objects_[index].second->state_dict(Scope::Rollback), point_.step);
  }
  for (ReplicaRollback& replica : replicas_) replica.set_point();
  point_.generators = default_generator_states(group_.device());
  point_.copy.reset();
  if (copies_ == false) return;
  // A copy that is made only once should not take a device's memory.
  point_.copy = cloned(whole_state(objects_), /*to_cpu=*/!copies_);
}

void Recovery::complete_point() {
  point_.parts = parts_.table();
  point_.complete = true;
  place_ = point_.place = group_.rank();
}

void Recovery::rewind() {
  for (std::size_t index = 0; index < objects_.size(); ++index) {
    point_.objects[index].load_into(*objects_[index].second, Scope::Rollback);
  }
  set_default_generator_states(group_.device(), point_.generators);
}

std::exception_ptr Recovery::cause_of_interruption() {
  if (std::exchange(admitting_, false)) return {};
  try {
    throw;
  } catch (const PeerError&) {
    return std::current_exception();
  } catch (const std::exception&) {
    // Autograd, or the program, may have put its own exception in the place of ours.
    try {
      group_.state().throw_if_failed();
    } catch (const PeerError&) {
      return std::current_exception();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first exception says more.
    }
    throw;
  }
}

bool Recovery::recover(std::exception_ptr failure) {
  Comm& group = group_.state();
  TrainingContext::of(group).peer_errors_to_defer = 0;
  calls_at_update_.reset();
  for (ReplicaRollback& replica : replicas_) replica.abandon_step();
  SamplersInUse::of(group).interrupt();
  for (bool lost = false;;) {
    const Regrouped now = group.regroup(failure);
    SamplersInUse::of(group).follow(group.host().members());
    try {
      agree_on_state();
      TrainingContext::of(group).is_stopping = false;
      lost = group_.any(lost || failure || !now.lost.empty(), call_);
      if (lost) saving_.after_rank_lost(point_.step);
      if (!now.too_few) return true;
      saving_.before_exit(point_.step);
      return false;
    } catch (const std::exception&) {
      failure = cause_of_interruption();
    }
  }
}

Recovery::RecoveryStatus Recovery::status() {
  if (group_.state().is_joining()) return RecoveryStatus::Joining;
  if (can_go_back()) return RecoveryStatus::AtPoint;
  const bool stopping = TrainingContext::of(group_.state()).is_stopping && replicas_.size() == 1 &&
                        replicas_.front().has_taken_one_step();
  return stopping ? RecoveryStatus::Stopping : RecoveryStatus::Diverged;
}

void Recovery::agree_on_state() {
  const RecoveryStatus own = status();
  const bool at_point = own == RecoveryStatus::AtPoint;
  const Dict mine{{"status", static_cast<int>(own)},
                  {"point", point_.number},
                  {"generation", point_.generation},
                  {"complete", point_.complete},
                  {"place", at_point ? point_.place : place_},
                  {"part", !at_point         ? parts_.take()
                           : point_.complete ? ""
                                             : point_.parts[point_.place]},
                  {"part changed", point_.part_changed}};
  std::vector<Report> reports;
  for (const Value& fields : gather_each(group_, mine, call_)) reports.emplace_back(fields);
  const auto best = std::ranges::min_element(reports, {}, [](const Report& report) {
    return std::tuple(report.status, report.point, !report.complete);
  });
  if (best->status >= RecoveryStatus::Diverged) {
    refuse_to_go_on("all ranks had changed their weights since");
  }
  const auto source = static_cast<int>(best - reports.begin());
  const bool sends = group_.rank() == source;
  const bool goes_on = best->status == RecoveryStatus::Stopping;
  const auto lacks_state = [&](const Report& report) {
    return &report != &*best &&
           (report.status != RecoveryStatus::AtPoint || report.point != best->point);
  };
  const bool receives = lacks_state(reports[group_.rank()]);
  const bool has_same_point = !goes_on && reports[group_.rank()].point == best->point;

  const Value plan =
      broadcast(group_, sends ? make_plan(reports, goes_on) : Value(), source, call_);
  if (plan["lacks a part"].as<bool>()) {
    refuse_to_go_on(
        "the lost rank may have added to its metrics or its own state since the update");
  }
  for (std::size_t index = 0; ReplicaRollback& replica : replicas_) {
    replica.on_reconfigure(plan["replicas"][index++], call_);
  }
  SamplersInUse::of(group_.state()).share_default_seeds(group_, source, call_);
  SamplersInUse::of(group_.state()).start_over();
  if (!receives) {
    if (point_.copy && std::ranges::any_of(replicas_, &ReplicaRollback::has_other_weights)) {
      load_whole_state(*point_.copy, objects_, point_.step);
    }
    rewind();
  }
  Value state;
  if (std::ranges::any_of(reports, lacks_state)) {
    if (sends) {
      state = Tuple{whole_state(objects_), seed_of_generator(),
                    List(point_.generators.begin(), point_.generators.end())};
    }
    state = broadcast_state(group_, state, source, call_.as("the job's state"));
  }

  // Do not communicate from here on: a second failure would leave `point_` half written.
  point_.number = number_in(plan, "point");
  point_.generation = static_cast<int>(number_in(plan, "generation"));
  point_.step = number_in(plan, "step");
  point_.stride = number_in(plan, "stride");
  point_.parts.clear();
  for (const Value& part : plan["parts"].as<List>()) point_.parts.push_back(part.as<std::string>());
  point_.complete = true;
  copies_ = plan["copies"].is_none() ? std::nullopt : std::optional(plan["copies"].as<bool>());
  if (receives) take_peers_state(state);
  if (receives && has_same_point) rewind();  // It has its own buffers and generators of that point.
  parts_.deal(point_.parts, point_.step);
  copy_objects();
  if (own == RecoveryStatus::Joining) group_.state().membership().caught_up();
  parts_.exchange(parts_.take(), 0, call_);
  complete_point();
}

void Recovery::refuse_to_go_on(const char* reason) const {
  throw Error(concat("a rank was lost, and run() at ", call_.place(),
                     " cannot go back to the last commit(): ", reason,
                     ". Call commit() after each step, and turn commit_copies on if the loop only "
                     "seldom has a collective or adds to metrics between the update and commit()"));
}

// The source's point, with the parts that the other survivors know better.
Value Recovery::make_plan(const std::vector<Report>& reports, bool goes_on) {
  const Report& own = reports[group_.rank()];
  // A job that resumes from the save which the loop was about to make goes on from here too.
  if (goes_on) set_point(point_.step + point_.stride, own.part);
  bool lacks_part = false;
  if (!point_.complete) {
    std::size_t known = 0;
    bool changed = point_.part_changed;
    for (const Report& report : reports) {
      if (report.status != own.status || report.point != own.point) continue;
      if (!report.part.empty()) point_.parts[report.place] = report.part;
      changed = changed || (!goes_on && report.part_changed);
      ++known;
    }
    lacks_part = changed && known < point_.parts.size();
    point_.complete = true;
  }
  List replicas;
  for (const ReplicaRollback& replica : replicas_) replicas.push_back(replica.plan_for_peers());
  return Dict{{"point", point_.number},
              {"generation", point_.generation},
              {"step", point_.step},
              {"stride", point_.stride},
              {"parts", List(point_.parts.begin(), point_.parts.end())},
              {"lacks a part", lacks_part},
              {"copies", copies_ ? Value(*copies_) : Value()},
              {"replicas", std::move(replicas)}};
}

void Recovery::take_peers_state(const Value& state) {
  // Ranks with one seed are meant to draw alike. A replica that reseeds then has the last word.
  if (state[1].as<std::int64_t>() == seed_of_generator()) {
    std::vector<at::Tensor> generators;
    for (const Value& one : state[2].as<List>()) generators.push_back(one.as<at::Tensor>());
    set_default_generator_states(group_.device(), generators);
  }
  load_whole_state(state[std::size_t{0}], objects_, point_.step);
}

}  // namespace allstep::detail
