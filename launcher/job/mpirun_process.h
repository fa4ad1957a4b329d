#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "launcher/job/job_spec.h"
#include "launcher/logs/stream.h"

namespace allstep::launcher {

/// One run of mpirun, whose output is that of all ranks. It reaps every child of this process.
class MpirunProcess {
 public:
  MpirunProcess(const JobSpec& job, Environment environment, Console& console, rlimit open_files);
  MpirunProcess(const MpirunProcess&) = delete;
  MpirunProcess& operator=(const MpirunProcess&) = delete;
  /// Kills what is left, and passes on the last output.
  ~MpirunProcess();

  void watch(Poller& poller) const;
  void advance(const Poller& poller);

  /// How mpirun has ended, such as "exited with code 1".
  const std::optional<std::string>& ending() const { return ending_; }
  /// Sends SIGTERM, and soon SIGKILL: mpirun would wait for ever for a host that is silent.
  void terminate();

  /// mpirun starts no rank until all hosts answer, and does not say which has not. So this runs
  /// `true` on each host through an mpirun of its own.
  void probe_hosts();
  void stop_probing();
  bool has_answered(int host) const { return answered_.contains(host); }

 private:
  void reap();
  void start_probes();

  const JobSpec& job_;
  Console& console_;
  std::array<std::unique_ptr<Stream>, 2> streams_;
  pid_t pid_ = 0;
  std::optional<std::string> ending_;
  Time kill_at_ = kNever;

  bool probing_ = false;
  int next_to_probe_ = 0;
  std::map<pid_t, int> probed_hosts_;
  std::set<int> answered_;
};

}  // namespace allstep::launcher
