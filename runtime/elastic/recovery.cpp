#include "runtime/elastic/recovery.h"

#include <allstep/checkpoints.h>
#include <allstep/gather.h>
#include <allstep/replica.h>

#include <algorithm>
#include <mutex>
#include <tuple>
#include <utility>

#include "collectives/diagnosis.h"
#include "common/exit_codes.h"
#include "common/text.h"
#include "runtime/base/generators.h"
#include "runtime/data/samplers_in_use.h"
#include "runtime/elastic/parcel.h"
#include "runtime/replica/replica_state.h"

namespace allstep::detail {
namespace {

static_assert(kTooFewRanksExitCode == kTooFewRanksCode, "the launcher must know such a job");

std::int64_t number_in(const Value& fields, const char* key) {
  return fields[key].as<std::int64_t>();
}

std::int64_t seed_of_generator() { return static_cast<std::int64_t>(initial_seed()); }

}  // namespace

struct Recovery::Report {
  explicit Report(const Value& fields)
      : standing(static_cast<Standing>(number_in(fields, "standing"))),
        mark(number_in(fields, "mark"), number_in(fields, "generation")),
        complete(fields["complete"].as<bool>()),
        place(number_in(fields, "place")),
        part(fields["part"].as<std::string>()),
        names(fields["names"].as<std::string>()) {}

  Standing standing;
  std::pair<std::int64_t, std::int64_t> mark;
  bool complete;
  std::int64_t place;
  std::string part;
  std::string names;
};

Recovery::Recovery(const Group& group, TrackedObjects objects, Saving saving,
                   std::optional<bool> copies, const Call& call)
    : group_(group),
      objects_(std::move(objects)),
      saving_(std::move(saving)),
      call_(call.as("recovery")),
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
    // What is added up to the update then counts, even if its rank does not live to commit.
    replicas_.emplace_back(*replica->state(), [this](const Call& update) {
      if (parts_.exist()) parts_.exchange(parts_.take(), false, update.as("before the update"));
    });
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
  bool started = group_.state().is_joining();
  if (started && !recover({})) return kTooFewRanksCode;
  while (true) {
    std::exception_ptr failure;
    try {
      if (!std::exchange(started, true)) {
        mark_.step = step;
        mark(step);
        complete_mark(mark_.parts[mark_.place], call_);
      }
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
  if (step < mark_.step) {
    throw Error(concat("commit(", step, ") at ", call.place(), " comes after step ", mark_.step,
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
  TrainingContext::of(group_.state()).peer_errors_to_defer = 0;
  if (accumulating) return;  // A mark holds no gradients, so the one before must serve.
  if (chooses_ && steps > 0) copies_ = steps > 1 || replicas_.size() > 1 || copies_ == true;
  mark(step);
  admitting_ = complete_mark(mark_.parts[mark_.place], call.as("commit"));
  if (admitting_) throw Error("a rank joins the job: let this exception reach run()");
}

void Recovery::mark(std::int64_t step) {
  ++mark_.number;
  mark_.generation = group_.state().connection.generation;
  if (step > mark_.step) mark_.stride = step - mark_.step;
  mark_.step = step;
  mark_.parts = parts_.table();
  mark_.parts.resize(std::max<std::size_t>(mark_.parts.size(), place_ + 1));
  mark_.place = place_;
  const std::string before = std::exchange(mark_.parts[place_], parts_.take());
  mark_.part_changed = before != mark_.parts[place_];
  mark_.complete = false;
  mark_objects();
}

void Recovery::mark_objects() {
  for (const auto& [name, object] : objects_) object->mark(mark_.step);
  for (ReplicaRollback& replica : replicas_) replica.set_point();
  mark_.generators = default_generator_states(group_.device());
  mark_.copy.reset();
  if (copies_ == false) return;
  // A copy that is made only once should not take a device's memory.
  mark_.copy = cloned(take_state(group_, objects_, mark_.step), /*to_cpu=*/!copies_);
}

bool Recovery::complete_mark(const std::string& own_part, const Call& call) {
  const bool joins = parts_.exchange(own_part, group_.state().membership().joiner_waits(), call);
  mark_.parts = parts_.table();
  mark_.complete = true;
  place_ = mark_.place = group_.rank();
  return joins;
}

void Recovery::rewind() {
  for (const auto& [name, object] : objects_) object->rewind();
  for (ReplicaRollback& replica : replicas_) replica.rewind();
  set_default_generator_states(group_.device(), mark_.generators);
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
  for (ReplicaRollback& replica : replicas_) replica.abandon_step();
  SamplersInUse::of(group).interrupt();
  for (bool lost = false;;) {
    const Regrouped now = group.regroup(failure);
    SamplersInUse::of(group).follow(group.host().members());
    try {
      agree_on_state();
      lost = group_.any(lost || failure || !now.lost.empty(), call_);
      if (lost) saving_.after_loss(mark_.step);
      if (!now.too_few) return true;
      saving_.before_exit(mark_.step);
      return false;
    } catch (const std::exception&) {
      failure = cause_of_interruption();
    }
  }
}

Recovery::Standing Recovery::standing() {
  if (group_.state().is_joining()) return Standing::Joining;
  if (mark_.copy || std::ranges::none_of(replicas_, &ReplicaRollback::has_other_weights)) {
    return Standing::AtMark;
  }
  const bool one_step = replicas_.size() == 1 && replicas_.front().has_taken_one_step();
  return one_step ? Standing::Updated : Standing::Spoiled;
}

void Recovery::agree_on_state() {
  const Standing own = standing();
  std::vector<std::string> names;
  for (const auto& [name, object] : objects_) names.push_back(name);
  const bool at_mark = own == Standing::AtMark;
  const Dict mine{{"standing", static_cast<int>(own)},
                  {"mark", mark_.number},
                  {"generation", mark_.generation},
                  {"complete", mark_.complete},
                  {"place", at_mark ? mark_.place : place_},
                  {"part", !at_mark         ? parts_.take()
                           : mark_.complete ? ""
                                            : mark_.parts[mark_.place]},
                  {"names", join(names)}};
  std::vector<Report> reports;
  for (const Value& fields : gather_each(group_, mine, call_)) reports.emplace_back(fields);
  for (int rank = 1; rank < group_.size(); ++rank) {
    if (reports[rank].names == reports[0].names) continue;
    throw Error(concat("run() at ", call_.place(), " tracks ", reports[0].names, " on rank ",
                       group_.state().global_rank(0), ", but ", reports[rank].names, " on rank ",
                       group_.state().global_rank(rank), ": track everything before run()"));
  }
  const auto best = std::ranges::min_element(reports, {}, [](const Report& report) {
    return std::tuple(report.standing, report.mark, !report.complete);
  });
  if (best->standing >= Standing::Spoiled) {
    throw Error(concat("the job cannot go back to commit(", mark_.step, ") in run() at ",
                       call_.place(),
                       ": its weights have changed since on all ranks, and not by one step and its "
                       "update. Call commit() after each step, or turn commit_copies on"));
  }
  const auto source = static_cast<int>(best - reports.begin());
  const bool sends = group_.rank() == source;
  const bool goes_on = best->standing == Standing::Updated;
  const auto lacks_state = [&](const Report& report) {
    return &report != &*best && (report.standing != Standing::AtMark || report.mark != best->mark);
  };
  const bool receives = lacks_state(reports[group_.rank()]);
  const bool has_same_mark = !goes_on && reports[group_.rank()].mark == best->mark;

  const Value plan =
      broadcast(group_, sends ? make_plan(reports, goes_on) : Value(), source, call_);
  for (std::size_t index = 0; ReplicaRollback& replica : replicas_) {
    replica.on_reconfigure(plan["replicas"][index++], call_);
  }
  SamplersInUse::of(group_.state()).start_over();
  if (!receives) {
    if (mark_.copy && std::ranges::any_of(replicas_, &ReplicaRollback::has_other_weights)) {
      load_state(*mark_.copy, objects_, mark_.step);
    }
    rewind();
  }
  Value state;
  if (std::ranges::any_of(reports, lacks_state)) {
    if (sends) {
      state = Tuple{take_state(group_, objects_, mark_.step), seed_of_generator(),
                    List(mark_.generators.begin(), mark_.generators.end())};
    }
    state = send_parcel(group_, state, source, call_.as("the job's state"));
  }

  // No collective comes before the mark is whole again.
  mark_.number = number_in(plan, "mark");
  mark_.generation = static_cast<int>(number_in(plan, "generation"));
  mark_.step = number_in(plan, "step");
  mark_.stride = number_in(plan, "stride");
  mark_.parts.clear();
  for (const Value& part : plan["parts"].as<List>()) mark_.parts.push_back(part.as<std::string>());
  mark_.complete = true;
  copies_ = plan["copies"].is_none() ? std::nullopt : std::optional(plan["copies"].as<bool>());
  if (receives) take_peers_state(state);
  if (receives && has_same_mark) rewind();  // It has its own buffers and generators of that mark.
  parts_.deal(mark_.parts);
  mark_objects();
  if (own == Standing::Joining) group_.state().membership().caught_up();
  complete_mark(parts_.take(), call_);
}

// The source's mark, with the parts that the other survivors know better.
Value Recovery::make_plan(const std::vector<Report>& reports, bool goes_on) {
  const Report& own = reports[group_.rank()];
  if (goes_on) {
    mark(mark_.step + mark_.stride);
    warn(concat("a rank was lost between the update of step ", mark_.step,
                " and its commit(), so the job goes on without the rest of that iteration. What "
                "must not be left out belongs before the step or after the loop over batches, "
                "unless commit_copies is on"));
  }
  if (!mark_.complete) {
    std::size_t known = 0;
    for (const Report& report : reports) {
      if (report.standing != own.standing || report.mark != own.mark) continue;
      mark_.parts.resize(std::max<std::size_t>(mark_.parts.size(), report.place + 1));
      if (!report.part.empty()) mark_.parts[report.place] = report.part;
      ++known;
    }
    if (mark_.part_changed && known < mark_.parts.size()) {
      warn(
          concat("what the lost rank added to its metrics or its own state after the update of "
                 "step ",
                 mark_.step, " is missing. Nothing is if that comes before the update"));
    }
    std::erase(mark_.parts, "");  // Of ranks that were lost before the first exchange.
    mark_.complete = true;
  }
  List replicas;
  for (const ReplicaRollback& replica : replicas_) replicas.push_back(replica.plan_for_peers());
  return Dict{{"mark", mark_.number},
              {"generation", mark_.generation},
              {"step", mark_.step},
              {"stride", mark_.stride},
              {"parts", List(mark_.parts.begin(), mark_.parts.end())},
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
  load_state(state[std::size_t{0}], objects_, mark_.step);
}

}  // namespace allstep::detail
