#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/socket.h"
#include "launcher/logs/console.h"
#include "launcher/process/poller.h"
#include "launcher/protocol/message.h"

namespace allstep::launcher {

/// Asks this node's workers for their stacks. It never blocks.
class StackCollector {
 public:
  static constexpr Duration kWaitForWorkers = std::chrono::seconds(3);

  explicit StackCollector(Console& console);

  /// The value of kStacksVariable for a worker.
  std::string variable_for(int rank) const;
  /// The worker has ended.
  void forget(int rank);

  /// For the coordinator's `request`. The `ranks` are living workers of this node.
  void ask(int request, const std::vector<int>& ranks);
  /// Prints the stacks of those `ranks` that have one to give, and have not just given it.
  void ask_before_kill(std::vector<int> ranks);
  /// Whether answers are still to come, which a signal to the workers could cut off.
  bool is_busy() const { return !requests_.empty(); }

  void watch(Poller& poller) const;
  /// Returns a Stack for each rank of the coordinator's requests that have ended.
  std::vector<Message> advance(const Poller& poller);

 private:
  /// A worker, or a process that it has started.
  struct Process {
    net::Socket socket;
    int rank = -1;
    pid_t pid = 0;
    int answers_owed = 0;
    std::string stacks;

    bool is_stopped() const;
    void read();
  };

  struct Request {
    std::optional<int> number;  ///< Unset before a kill.
    std::vector<int> ranks;
    Time due;
  };

  void accept_processes();
  void open(std::optional<int> number, const std::vector<int>& ranks);
  bool is_answered(const Request& request) const;
  std::string stacks_of(int rank) const;

  Console& console_;
  std::string address_;
  net::Listener listener_;
  std::list<Process> processes_;
  std::list<Request> requests_;
  std::map<int, Time> answered_at_;
};

}  // namespace allstep::launcher
