#include "launcher/verify/verdict.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <optional>

#include "common/text.h"
#include "launcher/verify/diagnosis.h"
#include "launcher/verify/tolerance.h"

namespace allstep::launcher {
namespace {

using Reported = Observation::Kind;
using Steps = std::vector<ObservedStep>;

Verdict cannot_tell(const std::string& why) {
  return {Verdict::CannotTell, concat("Cannot tell whether the ranks equal one process: ", why)};
}

double largest(const ObservedStep& step, Reported kind) {
  double distance = 0;
  for (const Observation& each : step.seen) {
    if (each.kind == kind) distance = std::max(distance, each.value);
  }
  return distance;
}

/// Rounding now and then puts the input of a ReLU or a maximum on its other side. That changes a
/// gradient a little and forward not at all, and is too rare to come in two steps.
bool is_lone_kink(const Steps& steps, const ObservedStep& step) {
  const auto differs = [](const ObservedStep& other) { return other.first_decisive() != nullptr; };
  const Precision& precision = step.precision();
  return std::ranges::count_if(steps, differs) == 1 && steps.size() > 1 &&
         largest(step, Reported::Gradient) <= std::min(precision.most, 300 * precision.tolerance) &&
         precision.epsilon < 1e-6 &&
         std::ranges::none_of(
             std::array{Reported::Schedule, Reported::Weight, Reported::Layer, Reported::Loss,
                        Reported::Buffer},
             [&](Reported kind) { return step.first_beyond(kind) != nullptr; });
}

const ObservedStep* first_different(const Steps& steps) {
  const auto found = std::ranges::find_if(steps, &ObservedStep::first_decisive);
  return found == steps.end() || is_lone_kink(steps, *found) ? nullptr : &*found;
}

class Judge {
 public:
  Judge(int ranks, const std::function<TrialResult(Trial::Role)>& run) : ranks_(ranks), run_(run) {}

  Verdict decide() {
    reference_ = run_(Trial::Role::Reference);
    if (const Observation* obstacle = reference_.find(Reported::Obstacle)) {
      return cannot_tell(obstacle->name + ".\n");
    }
    if (reference_.has_failed) {
      return cannot_tell("the program fails on one rank.\n" + reference_.last_output);
    }
    if (reference_.steps() == 0) {
      return cannot_tell(
          "the program has ended without a step of a Replica or of one of allstep's adapters.\n" +
          reference_.last_output);
    }
    const TrialResult uneven = run_(Trial::Role::Uneven);
    Verdict verdict = weigh(uneven);
    // A program may rely on equal shares, as for a recurrent state of fixed size.
    const bool may_need_even_shares = uneven.has_failed && !uneven.find(Reported::Refusal) &&
                                      uneven.find(Reported::Split) && !control_;
    if (!may_need_even_shares) return verdict;
    verdict = weigh(run_(Trial::Role::Even));
    if (verdict.outcome == Verdict::Agree) {
      verdict.report +=
          "With uneven shares the program fails, so a batch that the ranks cannot divide evenly "
          "would stop it. Even shares also hide a wrong weight.\n" +
          uneven.last_output;
    }
    return verdict;
  }

 private:
  Verdict weigh(const TrialResult& run) {
    Steps steps = steps_in(run.seen);
    if (first_different(steps) != nullptr) {
      if (!control_) control_ = run_(Trial::Role::Control);
      if (control_->has_failed || control_->find(Reported::Schedule)) {
        return cannot_tell("two runs on one rank do not take the same steps.\n" +
                           control_->last_output);
      }
      steps = steps_in(run.seen, control_->seen);
      if (const ObservedStep* step = first_different(steps)) {
        return differ(run, diagnose(*step, step == steps.data()));
      }
      if (const std::optional<Verdict> verdict = check_repeatable(steps)) return *verdict;
    }
    if (const Observation* obstacle = run.find(Reported::Obstacle)) {
      return cannot_tell(obstacle->name + ".\n");
    }
    if (run.has_failed) return failure(run);
    if (run.steps() < reference_.steps()) {
      return differ(run,
                    concat("They end after ", run.steps(), " steps, and one process goes on.\n",
                           "Likely cause: The end of the loop depends on the ranks.\n",
                           "Remedy: Loop over allstep's loader or sampler, whose batch size "
                           "is global.\n"));
    }
    return agree(run, steps);
  }

  /// The control run excuses a distance only as far as rounding can have caused its own.
  static std::optional<Verdict> check_repeatable(const Steps& steps) {
    for (const ObservedStep& step : steps) {
      for (const Observation& each : step.seen) {
        const bool decides = each.kind == Reported::Weight || each.kind == Reported::Gradient ||
                             each.kind == Reported::Buffer;
        if (!decides || each.value <= step.precision().most) continue;
        return cannot_tell(concat(
            "in ", step.seen.front().name, ", ", describe(each),
            ", but two runs on one rank are about as far apart.\nSeed every generator that the "
            "program draws from. If it does so already, its rounding in ",
            step.precision().name, " is too coarse: verify it in a wider type.\n"));
      }
    }
    return std::nullopt;
  }

  Verdict failure(const TrialResult& run) const {
    const Observation* refusal = run.find(Reported::Refusal);
    if (refusal == nullptr && run.steps() == 0 && !run.find(Reported::Replica)) {
      return cannot_tell(
          concat("on ", ranks_, " ranks the program fails before it trains.\n", run.last_output));
    }
    return {
        Verdict::Differ,
        concat(heading(run, "differ from"), "In their step ", run.steps() + 1, ", ",
               refusal != nullptr ? concat("allstep stops them: ", refusal->name, '\n')
                                  : "they fail, and one process does not.\n" + run.last_output)};
  }

  Verdict differ(const TrialResult& run, const std::string& where) const {
    if (const Observation* doubt = run.find(Reported::Doubt)) {
      return cannot_tell(concat("they differ, but so may a right program, because of ", doubt->name,
                                ", which verify cannot make the same on both.\n", where));
    }
    return {Verdict::Differ, heading(run, "differ from") + where};
  }

  Verdict agree(const TrialResult& run, const Steps& steps) const {
    double distance = 0;
    for (const ObservedStep& step : steps) {
      distance = std::max(distance, largest(step, Reported::Gradient));
    }
    const auto has_gradient = [](const ObservedStep& step) {
      return std::ranges::count(step.seen, Reported::Gradient, &Observation::kind) > 0;
    };
    if (std::ranges::none_of(steps, has_gradient)) {
      return cannot_tell("no step has given a finite gradient.\n");
    }
    std::string text =
        concat(heading(run, "equal"), "In ", steps.size(), " steps their gradients were within ",
               std::setprecision(2), distance, " of one process's, which is rounding in ",
               steps.back().precision().name, ". Their updates and buffers agree too.\n");
    for (const Reported kind : {Reported::Attribute, Reported::Loss}) {
      if (const Observation* other = steps.back().first_beyond(kind)) {
        text += concat("In ", steps.back().seen.front().name, ", ", describe(*other),
                       ". That has not changed the model so far.\n");
      }
    }
    return {Verdict::Agree, text};
  }

  std::string heading(const TrialResult& run, const char* verb) const {
    const Observation* split = nullptr;
    for (const Observation& each : run.seen) {
      if (each.kind == Reported::Split && (split == nullptr || each.value > split->value))
        split = &each;
    }
    return concat(ranks_, " ranks ", verb, " one process, ",
                  split != nullptr ? concat("on shares such as ", split->detail, " samples")
                                   : "on the shares that the program gives them",
                  ".\n");
  }

  const int ranks_;
  const std::function<TrialResult(Trial::Role)>& run_;
  TrialResult reference_;
  std::optional<TrialResult> control_;
};

}  // namespace

const Observation* TrialResult::find(Observation::Kind kind) const {
  const auto found = std::ranges::find(seen, kind, &Observation::kind);
  return found == seen.end() ? nullptr : &*found;
}

int TrialResult::steps() const {
  return static_cast<int>(std::ranges::count(seen, Observation::Kind::Step, &Observation::kind));
}

Verdict judge(int ranks, const std::function<TrialResult(Trial::Role)>& run) {
  return Judge(ranks, run).decide();
}

}  // namespace allstep::launcher
