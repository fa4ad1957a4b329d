#pragma once

#include <functional>
#include <vector>

#include "launcher/process/poller.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {

/// The supervisor's view of the process that the user started: its signals, and whether it lives.
class ParentPipe {
 public:
  explicit ParentPipe(FileDescriptor pipe);

  /// Also wakes the poller when a child of the supervisor changes state.
  void watch(Poller& poller) const;
  /// The signals since the last call.
  std::vector<int> signals();
  bool parent_died() const { return parent_died_; }

 private:
  FileDescriptor pipe_;
  FileDescriptor child_events_;
  bool parent_died_ = false;
};

/// Runs `supervise` in a child process, the supervisor ("job-keeper" in ps), and returns its exit
/// code in both processes.
///
/// Nothing can clean up after its own SIGKILL, so the launcher is two subreapers, in different
/// sessions, each of which kills all that is left when the other dies. This process only passes
/// `relayed` signals, Ctrl-Z and window changes down a pipe.
int run_in_supervisor(const std::vector<int>& relayed,
                      const std::function<int(ParentPipe&)>& supervise);

}  // namespace allstep::launcher
