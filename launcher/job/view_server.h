#pragma once

#include <string>
#include <vector>

#include "common/member_protocol.h"
#include "common/socket.h"
#include "launcher/process/poller.h"

namespace allstep::launcher {

/// Passes the coordinator's views on to this node's workers. It never waits for one that is frozen.
class ViewServer {
 public:
  ViewServer();

  /// The abstract socket that workers connect to, as "@name".
  const std::string& address() const { return address_; }
  const detail::MemberView& latest() const { return latest_; }

  void watch(Poller& poller) const;
  void advance(const Poller& poller);
  void publish(detail::MemberView view);

 private:
  std::string address_;
  detail::net::Listener listener_;
  std::vector<detail::net::Socket> workers_;
  detail::MemberView latest_;
};

}  // namespace allstep::launcher
