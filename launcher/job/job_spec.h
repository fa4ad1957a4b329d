#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/logs/log_options.h"
#include "launcher/process/poller.h"
#include "launcher/process/process.h"
#include "launcher/protocol/message.h"

namespace allstep::launcher {

/// When a launcher that waits for nodes says so.
inline constexpr Duration kFirstReminder = std::chrono::seconds(5);
inline constexpr Duration kReminderInterval = std::chrono::seconds(60);

/// How the nodes of a job find each other.
struct Rendezvous {
  int min_nodes = 1;
  int max_nodes = 1;
  /// Set in a static job; otherwise ranks are dealt out as nodes arrive.
  std::optional<int> node_rank;
  /// Where the coordinator is. Port 0, for one node only: any free one.
  std::string host = "127.0.0.1";
  int port = 0;
  /// Unset: whether `host` is this machine.
  std::optional<bool> is_host;
  /// What the coordinator's node is called in MASTER_ADDR, if not `host`.
  std::string local_addr;
  std::string run_id;
  std::string secret;
  Duration join_timeout = std::chrono::seconds(600);
  /// How long to wait for more nodes once there are enough.
  Duration last_call = std::chrono::seconds(30);
  Duration heartbeat = std::chrono::seconds(5);
  /// A node that says nothing for so long is lost.
  Duration silence = std::chrono::seconds(15);
};

/// What the one worker of a launcher is.
enum class Layer {
  /// The user's program, as are all the others.
  Direct,
  /// mpirun, which starts a launcher for each rank.
  AboveMpirun,
  /// The user's program, as one of mpirun's ranks.
  BelowMpirun,
};

/// Everything that one launcher is asked to do.
struct JobSpec {
  Words command;
  /// What the workers inherit.
  Environment environment;
  int workers = 1;
  std::string role = "default";
  Rendezvous rendezvous;
  int max_restarts = 0;
  /// The living workers go on while there are so many. 0: the loss of one stops all.
  int min_ranks = 0;
  /// From the request to stop until SIGKILL.
  Duration grace = std::chrono::seconds(30);
  /// The workers' deadline for each other.
  Duration worker_timeout = std::chrono::seconds(600);
  std::vector<int> forwarded_signals;
  /// The workers are allstep's own, and explain bad input themselves.
  bool own_program = false;
  bool virtual_local_rank = false;
  /// For each local rank. Empty: no binding.
  std::vector<std::vector<int>> cpus;
  LogOptions logs;

  Layer layer = Layer::Direct;
  /// Below mpirun: the node's place in the job, and the only local rank that this launcher starts.
  Start placement;
  int local_rank = 0;
};

}  // namespace allstep::launcher
