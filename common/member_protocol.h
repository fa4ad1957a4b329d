#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "common/status_channel.h"

// How the workers of a job with --min-ranks and their launchers agree on who is in it. Requests go
// up the status channel; views come down a Unix socket. Ranks are job-wide ids throughout.
namespace allstep::detail {

struct MemberRequest {
  static constexpr int kRegroup =
      0;                             ///< The worker waits for the next generation. May be repeated.
  static constexpr int kExtend = 1;  ///< The worker will be busy alone for `wait_ms`.
  static constexpr int kCaughtUp = 2;
  static constexpr int kDone = 3;        ///< The worker has closed its group in good order.
  static constexpr int kTurnedAway = 4;  ///< This joiner differs from the job, as another would.
  static constexpr int kStart = 5;  ///< A kRegroup from a worker that is still making its group.

  int rank = 0;
  int kind = kRegroup;
  /// The last generation that the worker was in. 0: none yet.
  int generation = 0;
  bool has_state = false;
  /// For kRegroup, how long the worker is willing to wait for the others.
  int wait_ms = 0;
  /// Whom the worker blames for the failure that made it ask, or -1 if there was none.
  int culprit = -1;
  bool timed_out = false;

  static auto fields(auto& self) {
    return std::tie(self.rank, self.kind, self.generation, self.has_state, self.wait_ms,
                    self.culprit, self.timed_out);
  }
  bool is_valid() const;

  StatusReport as_report() const;
  /// Nothing if the report is of another kind, or malformed.
  static std::optional<MemberRequest> in(const StatusReport& report);
};

/// All that a worker needs to know, so that only the latest view matters.
struct MemberView {
  /// Counts the groups that these workers have been told to form.
  int generation = 0;
  /// The members' ids, in the order of their ranks.
  std::vector<int> ids;
  int first_joiner = 0;
  bool too_few = false;

  /// The member that made this generation fail, or -1.
  int culprit = -1;
  bool culprit_died = false;
  bool timed_out = false;
  bool joiner_waits = false;
  /// There will be no other generation.
  bool is_last = false;

  static auto fields(auto& self) {
    return std::tie(self.generation, self.ids, self.first_joiner, self.too_few, self.culprit,
                    self.culprit_died, self.timed_out, self.joiner_waits, self.is_last);
  }
  bool operator==(const MemberView&) const = default;

  std::string pack() const;
  /// Takes the first view off `bytes`, unless it is incomplete.
  static std::optional<MemberView> take(std::string& bytes);
};

}  // namespace allstep::detail
