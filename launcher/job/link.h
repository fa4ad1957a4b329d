#pragma once

#include <memory>
#include <vector>

#include "launcher/job/job_spec.h"
#include "launcher/protocol/port.h"

namespace allstep::launcher {

/// A node's line to the coordinator. It yields orders, views and notes, and at last a Finish, which
/// comes only while the node is idle.
class CoordinatorLink {
 public:
  virtual ~CoordinatorLink() = default;

  /// Takes the workers' news, Idle and Leaving, and below mpirun Finish.
  virtual void send(const Message& message) = 0;
  virtual void watch(Poller& poller) = 0;
  virtual std::vector<Message> receive(const Poller& poller) = 0;
};

/// The job's coordinator if this node is to host it, else a connection to it.
std::unique_ptr<CoordinatorLink> make_link(const JobSpec& job);

std::unique_ptr<CoordinatorLink> make_host_link(const JobSpec& job, Port port);
std::unique_ptr<CoordinatorLink> make_remote_link(const JobSpec& job);

/// How this node introduces itself, short of a challenge and a proof.
Join make_join(const JobSpec& job);

}  // namespace allstep::launcher
