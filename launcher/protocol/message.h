#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "common/member_protocol.h"

namespace allstep::launcher {

// What launchers tell each other. Each runs only the command that its own user gave it: no message
// has room for a command, a path or the name of a variable.

/// Changes with the messages. Hello stays as it is, so that versions can tell each other apart.
inline constexpr int kProtocolVersion = 4;
inline constexpr std::size_t kLongestMessage = 1 << 15;
inline constexpr int kMostWorkersPerNode = 4096;
inline constexpr int kMostNodes = 4096;
/// The most workers under --min-ranks, where one message lists them all.
inline constexpr int kMostMembers = 8000;

/// The coordinator's greeting on a new connection.
struct Hello {
  std::string protocol = "allstep";
  int version = kProtocolVersion;
  std::string challenge;

  static auto fields(auto& self) { return std::tie(self.protocol, self.version, self.challenge); }
};

/// A node's answer to Hello.
struct Join {
  std::string run_id;
  /// A digest of the work that the node was given, by which jobs without a name tell each other
  /// apart.
  std::string work;
  std::string host;
  std::string role;
  /// Tells that two connections come from one launcher.
  std::string identity;
  /// The place that the node asks for. -1: any.
  int node_rank = -1;
  int min_nodes = 1;
  int max_nodes = 1;
  int workers = 1;
  /// What the node has been through, for a coordinator that was itself started again.
  int generations = 0;
  int restarts = 0;
  std::string launch_id;
  /// Below mpirun: the rank of its one worker.
  int mpi_rank = -1;
  std::string challenge;
  std::string proof;

  static auto fields(auto& self) {
    return std::tie(self.run_id, self.work, self.host, self.role, self.identity, self.node_rank,
                    self.min_nodes, self.max_nodes, self.workers, self.generations, self.restarts,
                    self.launch_id, self.mpi_rank, self.challenge, self.proof);
  }
};

struct Welcome {
  std::string proof;
  /// The coordinator's settings hold for all nodes.
  int heartbeat_ms = 0;
  int silence_ms = 0;

  static auto fields(auto& self) {
    return std::tie(self.proof, self.heartbeat_ms, self.silence_ms);
  }
};

struct Heartbeat {
  static auto fields(auto& /*self*/) { return std::tie(); }
};

/// Start your workers, with this place in the job.
struct Start {
  int generation = 0;
  int restarts = 0;
  int max_restarts = 0;
  int node_rank = 0;
  int nodes = 1;
  int first_rank = 0;
  int world_size = 1;
  int first_role_rank = 0;
  int role_size = 1;
  /// Empty: the address by which the node knows the coordinator.
  std::string master_addr;
  int master_port = 0;
  /// The coordinator's store: a port at the master's address, or on its own node an abstract
  /// socket.
  int store_port = 0;
  std::string store_socket;
  /// 0: the job has no --min-ranks.
  int min_ranks = 0;
  /// The other nodes' workers are running already.
  bool joining = false;
  /// See kLaunchVariable.
  std::string launch_id;
  /// New for each generation. See workers_secret().
  std::string nonce;

  static auto fields(auto& self) {
    return std::tie(self.generation, self.restarts, self.max_restarts, self.node_rank, self.nodes,
                    self.first_rank, self.world_size, self.first_role_rank, self.role_size,
                    self.master_addr, self.master_port, self.store_port, self.store_socket,
                    self.min_ranks, self.joining, self.launch_id, self.nonce);
  }
};

/// A worker has ended.
struct Exit {
  int rank = 0;
  std::string host;
  int pid = 0;
  /// 128 + the signal, if one killed it.
  int code = 0;
  int signal = 0;
  /// The launcher had asked the worker to stop.
  bool asked = false;
  /// The worker died of a signal from the launcher.
  bool ended_by_launcher = false;
  /// The worker had been stopped by SIGSTOP or the like.
  bool frozen = false;
  /// The last lines of its stderr.
  std::string stderr_tail;
  /// The peer that it blamed over its status channel, or -1.
  int blamed_rank = -1;
  /// That peer did not go away; it missed the deadline.
  bool blamed_timed_out = false;
  /// The worker was the subject of a Kill.
  bool given_up = false;

  static auto fields(auto& self) {
    return std::tie(self.rank, self.host, self.pid, self.code, self.signal, self.asked,
                    self.ended_by_launcher, self.frozen, self.stderr_tail, self.blamed_rank,
                    self.blamed_timed_out, self.given_up);
  }
};

/// End your workers.
struct Stop {
  int signal = 0;
  /// How long they may take to end by themselves before they get the signal.
  int patience_ms = 0;
  /// The job has failed, so a stopped worker is killed and not woken to save.
  bool failed = false;
  /// A rank that has missed its peers' deadline and is killed at once, or -1.
  int hung_rank = -1;

  static auto fields(auto& self) {
    return std::tie(self.signal, self.patience_ms, self.failed, self.hung_rank);
  }
};

/// All the node's workers and their descendants are gone.
struct Idle {
  static auto fields(auto& /*self*/) { return std::tie(); }
};

/// The node's launcher got a signal.
struct Leaving {
  int signal = 0;

  static auto fields(auto& self) { return std::tie(self.signal); }
};

/// Something for the user to read.
struct Note {
  std::string text;

  static auto fields(auto& self) { return std::tie(self.text); }
};

/// The job is over for this node, or it is turned away. From below mpirun: why it cannot start.
struct Finish {
  int code = 0;
  std::string report;

  static auto fields(auto& self) { return std::tie(self.code, self.report); }
};

/// The job goes on without this worker.
struct Kill {
  int rank = 0;

  static auto fields(auto& self) { return std::tie(self.rank); }
};

/// Start a joiner in the place of a worker that has ended.
struct Replace {
  int rank = 0;
  int local_rank = 0;
  int restarts = 0;

  static auto fields(auto& self) { return std::tie(self.rank, self.local_rank, self.restarts); }
};

/// To a launcher below mpirun: the one above has got this signal.
struct Forward {
  int signal = 0;

  static auto fields(auto& self) { return std::tie(self.signal); }
};

/// Workers that were started through mpirun are out of reach, and will never be reported.
struct Unreachable {
  std::string report;

  static auto fields(auto& self) { return std::tie(self.report); }
};

/// To the coordinator: have these ranks' stacks shown. From it: send those of your workers.
struct StacksWanted {
  enum Occasion { Late, TimedOut, Stalled, Asked };

  int occasion = Asked;
  /// Empty: all.
  std::vector<int> ranks;
  /// The coordinator's number for its request.
  int request = 0;

  static auto fields(auto& self) { return std::tie(self.occasion, self.ranks, self.request); }
};

/// One worker's answer to StacksWanted.
struct Stack {
  int request = 0;
  int rank = 0;
  std::string text;

  static auto fields(auto& self) { return std::tie(self.request, self.rank, self.text); }
};

/// A worker's StallReport.
struct Stall {
  int rank = 0;
  int stalled_ms = 0;

  static auto fields(auto& self) { return std::tie(self.rank, self.stalled_ms); }
};

using Message = std::variant<Hello, Join, Welcome, Heartbeat, Start, Exit, Stop, Idle, Leaving,
                             Note, Finish, Kill, Replace, detail::MemberRequest, detail::MemberView,
                             Forward, Unreachable, StacksWanted, Stack, Stall>;

/// A frame: the length of the rest, the message's kind, then its fields. Lengths and integers have
/// four bytes, least significant first.
std::string encode(const Message& message);

/// Takes the first frame off `bytes`, or returns nothing if it is incomplete. Throws an Error if it
/// is too long or malformed, or has values out of range.
std::optional<Message> decode(std::string_view& bytes);

}  // namespace allstep::launcher
