#pragma once

#include <list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "launcher/job/member_list.h"

namespace allstep::launcher {

/// The coordinator's part in showing stacks: it asks all nodes for them, and merges the answers
/// into one report. It also notices when all ranks have stalled.
class StackReports {
 public:
  /// For one generation, whose nodes it addresses through `outbox`.
  explicit StackReports(Outbox& outbox) : outbox_(outbox) {}

  /// Takes what concerns it of a node's messages. `ranks` is how many have been started so far.
  void receive(NodeId node, const Message& message, int ranks, Time now);
  void lose(NodeId node);

  /// Shows the reports that are complete or overdue.
  void decide(Time now);
  /// Shows all reports, since no more answers will come.
  void finish();

 private:
  struct Report {
    int request = 0;
    int occasion = 0;
    std::string heading;
    Time due;
    std::set<int> asked;
    std::map<int, std::string> stacks;
    bool is_shown = false;
  };

  struct Progress {
    NodeId node = 0;
    int stalled_ms = 0;
  };

  void open(const StacksWanted& wanted, Time now);
  void note_end(int rank);
  bool is_complete(const Report& report) const;
  void show(Report& report);

  Outbox& outbox_;
  int ranks_ = 0;
  int requests_ = 0;
  /// One that has been shown stays until it is due, so that each waiting rank does not bring
  /// another.
  std::list<Report> reports_;
  std::set<int> ended_;
  /// Their stall has been shown. It is no news if they outlive the ranks that waited for them.
  std::set<int> timed_out_;
  /// Of the living ranks that have made a group.
  std::map<int, Progress> progress_;
  /// How long the ranks had stalled when that was reported. 0 while some rank makes progress.
  int reported_stall_ms_ = 0;
};

}  // namespace allstep::launcher
