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

/// The run id of a job that was given no --rdzv-id, as in torchrun.
inline constexpr const char* kUnnamedJob = "none";

/// How the nodes of a job find each other.
struct Rendezvous {
  int min_nodes = 1;
  int max_nodes = 1;
  /// Set in a static job; otherwise ranks are dealt out as nodes arrive.
  std::optional<int> node_rank;
  /// The flags would suit node 0 of a static job too, so the first node to join decides.
  bool may_be_static = false;
  /// Where the coordinator is. Port 0, for one node only: any free one.
  std::string host = "127.0.0.1";
  int port = 0;
  /// Below mpirun: further addresses of that host, of which only some may be in reach.
  Words other_addresses;
  /// Whether this node runs the coordinator. If unset, it does if `host` is this machine.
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

struct Host {
  std::string name;
  /// The host's workers. 0: as many as -n says.
  int workers = 0;
};

/// How a launcher starts its workers.
enum class Layer {
  Direct,
  /// Through mpirun, which starts a launcher for each rank.
  AboveMpirun,
  /// As one of the launchers that mpirun has started, with one worker.
  BelowMpirun,
};

/// Everything that one launcher is asked to do.
struct JobSpec {
  /// The workers' command, or above mpirun the arguments for mpirun.
  Words command;
  /// What the workers inherit.
  Environment environment;
  int workers = 1;
  std::string role = "default";
  Rendezvous rendezvous;
  int max_restarts = 0;
  /// The living workers go on while there are so many. 0: if one dies, all stop.
  int min_ranks = 0;
  /// From the request to stop until SIGKILL.
  Duration grace = std::chrono::seconds(30);
  /// The workers' deadline for each other, until they report one.
  Duration worker_timeout = std::chrono::seconds(600);
  std::vector<int> forwarded_signals;
  /// The workers are allstep's own, and explain bad input themselves.
  bool own_program = false;
  bool virtual_local_rank = false;
  /// The CPUs of each local rank. Empty: no binding.
  std::vector<std::vector<int>> cpus;
  LogOptions logs;

  Layer layer = Layer::Direct;
  /// Above mpirun: the mpirun command with its settings, and where the workers go.
  Words mpirun;
  std::vector<Host> hosts;
  /// Below mpirun: the place of the one worker, and why it cannot start, if that is known.
  int rank = -1;
  int local_rank = 0;
  std::optional<Finish> obstacle;
};

}  // namespace allstep::launcher
