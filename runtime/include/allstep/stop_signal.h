#pragma once

#include <allstep/group.h>

#include <array>
#include <csignal>

namespace allstep {

/// The exit code of a job that saved and stopped on a signal: EX_TEMPFAIL.
inline constexpr int kStoppedExitCode = 75;

/// While it lives, SIGTERM, SIGINT and SIGUSR1 ask the job to stop and do not end the process.
class StopSignal {
 public:
  explicit StopSignal(Group group);
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  ~StopSignal();

  /// Collective. Whether any rank has had such a signal, so that all stop after the same step.
  bool requested(const Call& call = {}) const;

 private:
  Group group_;
  unsigned signals_before_;
  std::array<struct sigaction, 3> previous_{};
};

}  // namespace allstep
