#pragma once

#include <csignal>

#include "launcher/job/job_spec.h"
#include "launcher/verify/sandbox.h"
#include "launcher/verify/verdict.h"

namespace allstep::launcher {

/// Runs a job again and again for `allstep verify`, each time in a new sandbox.
class Trials {
 public:
  struct Options {
    int steps = 0;
    bool is_trainer = false;  ///< The job's command takes --set.
    std::vector<Path> hidden;
  };

  /// `job` has the workers of the runs on several ranks. Throws a UsageError if the job's files
  /// cannot be protected.
  Trials(JobSpec job, Options options);

  /// Throws an ExitError if a signal ends the command meanwhile.
  TrialResult run(Trial::Role role) const;

 private:
  /// Holds the runs' records. While it exists, the signals that would leave it behind are blocked.
  struct Folder {
    explicit Folder(const std::vector<int>& signals);
    Folder(const Folder&) = delete;
    Folder& operator=(const Folder&) = delete;
    ~Folder();

    Path path;
    sigset_t awaited{};
    sigset_t mask_before{};
  };

  JobSpec job_for(const Trial& trial) const;
  [[noreturn]] void become_launcher(const Trial& trial) const;
  /// Returns the exit code.
  int wait_for(pid_t launcher, const Trial& trial) const;

  JobSpec job_;
  Options options_;
  std::vector<ProcessInfo> inherited_ = list_children();  ///< They are not the job's.
  Folder folder_;
  Sandbox sandbox_;
};

}  // namespace allstep::launcher
