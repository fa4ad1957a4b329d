#pragma once

#include <functional>
#include <vector>

#include "launcher/process/poller.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {

/// The keeper's view of the process that the user started: its signals, and whether it lives.
class Lifeline {
 public:
  explicit Lifeline(FileDescriptor pipe);

  /// Also wakes the poller when a child of the keeper changes state.
  void watch(Poller& poller) const;
  /// The signals since the last call.
  std::vector<int> signals();
  bool cut() const { return cut_; }

 private:
  FileDescriptor pipe_;
  FileDescriptor child_events_;
  bool cut_ = false;
};

/// Runs `keep` in a child process, the keeper, and returns its exit code in both processes.
///
/// Nothing can clean up after its own SIGKILL, so the launcher is two subreapers, in different
/// sessions, each of which kills all that is left when the other dies. This process only passes
/// `relayed` signals, Ctrl-Z and window changes down the lifeline.
int run_in_keeper(const std::vector<int>& relayed, const std::function<int(Lifeline&)>& keep);

}  // namespace allstep::launcher
