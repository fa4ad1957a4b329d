#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "common/status_channel.h"
#include "launcher/job/job_spec.h"
#include "launcher/job/view_server.h"
#include "launcher/logs/log_folder.h"
#include "launcher/logs/stream.h"

namespace allstep::launcher {

/// One generation of this node's workers, with all that they start. It reaps every child of this
/// process, which must be a subreaper.
class Workers {
 public:
  Workers(const JobSpec& job, Start start, const LogFolder& folder, Console& console,
          rlimit open_files);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  /// Kills what is left, and passes on its last output.
  ~Workers();

  /// Starts the workers.
  void spawn_all();

  void watch(Poller& poller) const;
  /// Returns what the workers have asked since the last call, and then which of them have ended.
  std::vector<Message> advance(const Poller& poller);
  /// Whether every worker has been reported, and no descendant is left.
  bool done() const { return done_; }

  /// Whether the job has --min-ranks, which the next three need.
  bool are_members() const { return views_.has_value(); }
  void publish(const MemberView& view);
  void give_up(int rank);
  void replace(const Replace& order);

  /// Begins the grace period, unless it has begun. A later call can only hasten the signal.
  void stop(const Stop& order);
  /// Sends a signal of the user's now, even if one has been sent, and begins the grace period.
  void forward(int signal);
  /// For Ctrl-Z.
  void suspend();
  void resume();
  void follow_window();

 private:
  struct Worker {
    int rank = 0;
    int local_rank = 0;
    pid_t pid = 0;
    bool alive = false;
    Time stopped_since = kNever;
    bool frozen = false;
    Time given_up_at = kNever;
    std::set<int> signals_sent;
    std::optional<PeerBlame> blame;
    Time blamed_at;
    std::array<std::unique_ptr<Stream>, 2> streams;
  };

  void spawn_one(const Start& start, int local_rank);
  Stream::Route route(const Worker& worker, StreamKind kind,
                      const std::filesystem::path& folder) const;
  bool is_shown(const Worker& worker, StreamKind kind) const;
  void read_status_reports();
  std::vector<Exit> reap();
  Exit record_exit(Worker& worker, int status);
  void send(Worker& worker, int signal) const;
  void ask_to_stop(int signal);
  void end_leftovers();
  Time freeze_deadline(const Worker& worker) const;
  void enforce_deadlines(std::vector<Exit>& exits);
  bool any_alive() const;

  const JobSpec& job_;
  Start start_;
  const LogFolder& folder_;
  Console& console_;
  std::string host_;
  rlimit open_files_;
  std::array<std::shared_ptr<LogFile>, 2> filtered_files_;
  StatusListener status_;
  std::optional<ViewServer> views_;  ///< Set with --min-ranks.
  std::vector<Worker> workers_;
  std::vector<Message> news_;

  int stop_signal_ = 0;
  Time signal_at_ = kNever;
  Time explain_at_ = kNever;
  Time kill_at_ = kNever;
  Time give_up_at_ = kNever;
  Time next_sweep_;
  bool asked_ = false;
  /// The last signal that each process group was sent.
  std::map<pid_t, int> asked_groups_;
  bool suspended_ = false;
  bool done_ = false;
};

}  // namespace allstep::launcher
