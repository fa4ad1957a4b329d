#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/job/job_spec.h"
#include "launcher/job/member_list.h"
#include "launcher/job/stack_reports.h"

namespace allstep::launcher {

/// The node that the coordinator runs on.
inline constexpr NodeId kOwnNode = 0;

/// Decides for all nodes when workers start, stop and start again, and how the job ends. It only
/// turns messages into messages, and serves a job of one node as it does one of many.
class Coordinator {
 public:
  Coordinator(const JobSpec& job, int master_port, Time now);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  /// Returns why the node is turned away, if it is.
  std::optional<std::string> admit(NodeId id, const Join& join);
  void receive(NodeId id, const Message& message, Time now = Clock::now());
  /// `how` completes "lost node 1 (host): ...".
  void lose(NodeId id, const std::string& how);

  /// Call it after each batch of events, and at the deadline.
  void decide(Time now);
  Time deadline() const;

  bool gathering() const { return phase_ == Phase::Gathering; }
  Outbox take_outbox();

 private:
  enum class Phase { Gathering, Running, Finished };

  struct Node {
    NodeId id = 0;
    Join join;
    /// Set while the node belongs to the running generation; otherwise it waits for a place.
    std::optional<int> rank;
    bool busy = false;
    /// The signal that the node's launcher got, or 0.
    int leaving = 0;
    /// With --min-ranks: when the others go on without it, unless they have had a signal too.
    Time dismiss_at = kNever;
    bool dismissed = false;
  };

  /// What has happened in the running generation.
  struct Generation {
    std::vector<Exit> exits;
    bool stopping = false;
    int patience_ms = 0;
    bool hung_rank_named = false;
    /// The generation is being stopped only to take in new nodes.
    bool growing = false;
    /// The first node that was lost, if no worker had failed by itself before.
    std::string lost_node;
    /// The first launcher that got a signal, and whether that is why the workers stopped.
    std::string departure;
    int departure_signal = 0;
    bool interrupted = false;
  };

  void note_exit(const Exit& exit);
  void note_lost_node(const std::string& report);
  void note_leaving(Node& node, int signal);
  void stop_all(const Stop& order);
  void note_fatal_failures();
  void take_in_nodes();
  void dismiss_nodes(Time now);
  void gather(Time now);
  int workers_present() const;
  void start_generation();
  void end_generation(Time now);
  Finish verdict() const;
  /// Whether a job with --min-ranks has ended in a way that rules out a restart.
  bool is_final() const;
  void finish(const Finish& verdict);
  void tell_all(const std::string& text);
  std::string describe_nodes() const;
  int members() const;

  const JobSpec& job_;
  int master_port_;
  std::string launch_id_;
  Phase phase_ = Phase::Gathering;
  /// In order of arrival, so the coordinator's own is first.
  std::vector<Node> nodes_;
  Words lost_hosts_;
  int generations_ = 0;
  int restarts_ = 0;
  int world_size_ = 0;
  Generation current_;
  /// Set while a generation runs with --min-ranks.
  std::optional<MemberList> member_list_;
  std::optional<StackReports> stack_reports_;  ///< Set while a generation runs.
  Time gathering_since_;
  Time reminder_at_;
  Time last_call_ends_ = kNever;
  Outbox outbox_;
};

}  // namespace allstep::launcher
