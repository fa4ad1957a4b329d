#pragma once

#include <allstep/group.h>
#include <sys/types.h>

#include <csignal>

namespace allstep {

/// The exit code of a job that saved and stopped on a signal: EX_TEMPFAIL.
inline constexpr int kStoppedExitCode = 75;

/// While it lives, SIGTERM, SIGINT, SIGHUP and SIGUSR1 ask the job to stop and do not end the
/// process. Under nohup, SIGHUP stays ignored. A forked child takes the first three as it would
/// have without this, and passes over SIGUSR1.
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
  pid_t process_;
};

}  // namespace allstep
