#pragma once

#include <memory>
#include <vector>

#include "launcher/job/job.h"
#include "launcher/protocol/port.h"

namespace allstep::launcher {

/// A node's line to the coordinator. It yields Start, Stop and Note, and at last a Finish, which
/// comes only while the node is idle.
class Link {
 public:
  virtual ~Link() = default;

  /// Takes Exit, Idle and Leaving.
  virtual void send(const Message& message) = 0;
  virtual void watch(Poller& poller) = 0;
  virtual std::vector<Message> receive(const Poller& poller) = 0;
};

/// The job's coordinator if this node is to host it, else a connection to it.
std::unique_ptr<Link> make_link(const Job& job);

std::unique_ptr<Link> make_host_link(const Job& job, Port port);
std::unique_ptr<Link> make_remote_link(const Job& job);
/// For a launcher below mpirun, which has its place already and answers only for its own worker.
std::unique_ptr<Link> make_rank_link(const Job& job);

/// How this node introduces itself, short of a challenge and a proof.
Join introduction(const Job& job);

}  // namespace allstep::launcher
