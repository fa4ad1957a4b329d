#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "common/status_channel.h"
#include "launcher/job/job_spec.h"
#include "launcher/job/stack_collector.h"
#include "launcher/job/view_server.h"
#include "launcher/job/worker_set.h"
#include "launcher/logs/log_folder.h"
#include "launcher/logs/stream.h"

namespace allstep::launcher {

/// The workers that this launcher starts itself, with all that they start.
class Workers final : public WorkerSet {
 public:
  Workers(const JobSpec& job, Start start, const LogFolder& folder, Console& console,
          rlimit open_files);
  ~Workers() override;

  void spawn_all() override;
  void watch(Poller& poller) const override;
  std::vector<Message> advance(const Poller& poller) override;
  bool done() const override { return done_; }

  void stop(const Stop& order) override;
  void forward(int signal) override;
  void suspend() override;
  void resume() override;
  bool is_suspended() const override;
  void follow_window() override;
  void ask_for_stacks(const StacksWanted& wanted) override;

  bool are_members() const override { return views_.has_value(); }
  void publish(const MemberView& view) override;
  void give_up(int rank, bool is_late) override;
  void replace(const Replace& order) override;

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
  static void send(Worker& worker, int signal);
  void ask_to_stop(int signal);
  void end_leftovers();
  Time freeze_deadline(const Worker& worker) const;
  void enforce_deadlines(std::vector<Exit>& exits);
  bool any_alive() const;
  /// Those of `ranks` that are living workers of this node. Empty stands for all.
  std::vector<int> alive_among(const std::vector<int>& ranks) const;

  const JobSpec& job_;
  Start start_;
  const LogFolder& folder_;
  Console& console_;
  std::string host_;
  rlimit open_files_;
  std::array<std::shared_ptr<LogFile>, 2> filtered_files_;
  StatusListener status_;
  std::optional<ViewServer> views_;  ///< Set with --min-ranks.
  StackCollector stacks_;
  /// Orders that wait for stacks, since a worker cannot answer once it has had its signal.
  std::vector<std::function<void()>> held_orders_;
  std::vector<Worker> workers_;
  std::vector<Message> news_;
  /// The longest timeout that a worker has reported.
  std::optional<Duration> reported_timeout_;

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
