#pragma once

#include <span>

#include "common/verification.h"
#include "launcher/errors.h"

namespace allstep::launcher {

/// What the rounding of a floating-point type may do to a step.
struct Precision {
  const char* name;
  double epsilon;
  /// A distance up to this is always rounding.
  double tolerance;
  /// One up to this is rounding if the control run is about as far off, as in a deep ReLU network.
  double most;

  /// For the value of a Step observation.
  static const Precision& of(double epsilon);
};

/// The observations of one step, from its Step on.
struct ObservedStep {
  std::span<const Observation> seen;
  /// The control run's observations, if it has been run.
  std::span<const Observation> control;

  const Precision& precision() const { return Precision::of(seen.front().value); }
  /// The distance that rounding explains for this kind of observation.
  double allowance(Observation::Kind kind) const;
  /// The first observation of this kind that rounding does not explain, or null.
  const Observation* first_beyond(Observation::Kind kind) const;
  /// The same among those that change the model, and so decide the verdict.
  const Observation* first_decisive() const;
};

std::vector<ObservedStep> steps_in(std::span<const Observation> seen,
                                   std::span<const Observation> control = {});

}  // namespace allstep::launcher
