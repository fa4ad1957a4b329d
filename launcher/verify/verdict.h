#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/verification.h"
#include "launcher/errors.h"

namespace allstep::launcher {

/// What a run of the program has left.
struct TrialResult {
  std::vector<Observation> seen;
  bool has_failed = false;  ///< It has neither ended well nor been stopped after its last step.
  std::string last_output;

  /// The first of this kind, or null.
  const Observation* find(Observation::Kind kind) const;
  int steps() const;
};

struct Verdict {
  /// These are the exit codes.
  enum Outcome : std::uint8_t { Agree = 0, Differ = 1, CannotTell = 2 };

  Outcome outcome = CannotTell;
  std::string report;
};

/// Decides whether `ranks` ranks equal one process. `run` is asked only for the runs that it takes.
Verdict judge(int ranks, const std::function<TrialResult(Trial::Role)>& run);

}  // namespace allstep::launcher
