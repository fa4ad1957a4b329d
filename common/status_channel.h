#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/file_descriptor.h"
#include "common/host.h"

// How a worker tells its launcher what an exit code cannot.
//
// Each report is one datagram to an abstract Unix socket that ALLSTEP_STATUS names. No descriptor
// is inherited or kept, so it works from any thread, below a shell script and after a fork. Once
// the call returns, the report is in the launcher's queue, ahead of the worker's exit.
namespace allstep::detail {

enum class BlameReason { Died, Left, TimedOut, Failed };

/// The peer on whose account a worker cannot go on.
struct PeerBlame {
  /// The peer's rank in the whole job, not in a sub-group.
  int rank = 0;
  BlameReason reason = BlameReason::Died;
};

/// A launcher ignores the events and fields that it does not know.
struct StatusReport {
  static constexpr std::string_view kBlame = "blame";
  static constexpr std::string_view kRecovered = "recovered";

  std::string event;
  std::map<std::string, std::string> fields;

  /// What a kBlame report says. Nothing for any other.
  std::optional<PeerBlame> blame() const;
};

/// The worker's end. Without a launcher it does nothing.
class StatusChannel {
 public:
  explicit StatusChannel(const VariableLookup& variables = environment_variable);

  /// Call it when a PeerError is raised. If the worker then fails, the launcher names that peer as
  /// the cause, and kills it at once if it timed out. A later call replaces this one.
  void blame(int rank, BlameReason reason) const noexcept;

  /// The program has caught the error and works with its peers again: the blame is withdrawn.
  void recovered() const noexcept;

  /// Best effort. It waits at most a second for a launcher whose queue is full.
  void send(const StatusReport& report) const noexcept;

 private:
  int rank_ = 0;
  std::string socket_name_;
};

/// The launcher's end, for all its workers. It hears only processes of its own user.
class StatusListener {
 public:
  StatusListener();

  /// The value of ALLSTEP_STATUS for a worker.
  std::string variable_for(int rank) const;
  /// Readable when there is a report.
  int descriptor() const { return socket_.get(); }

  /// What has arrived, each with the rank that sent it. Never blocks.
  std::vector<std::pair<int, StatusReport>> receive();

 private:
  std::string name_;
  FileDescriptor socket_;
};

}  // namespace allstep::detail
