#pragma once

#include <list>
#include <string>
#include <vector>

#include "launcher/protocol/channel.h"

namespace allstep::launcher {

/// Accepts connections, and holds them until a launcher has introduced itself on them.
class JoinListener {
 public:
  struct Caller {
    Channel channel;
    std::string address;
    Hello hello;
    Join join;
    bool knows_secret = false;
  };

  explicit JoinListener(std::string secret) : secret_(std::move(secret)) {}

  /// With an empty listener, only the launchers that have already connected can still join.
  void listen_on(net::Listener listener) { listener_ = std::move(listener); }
  bool is_listening() const { return static_cast<bool>(listener_); }

  void watch(Poller& poller) const;
  /// The callers whose Join has come since the last call.
  std::vector<Caller> receive(const Poller& poller);
  /// Lets a caller in, and returns its channel.
  Channel welcome(Caller& caller, Duration heartbeat, Duration silence) const;

 private:
  void accept_one();

  std::string secret_;
  net::Listener listener_;
  std::list<Caller> strangers_;
};

}  // namespace allstep::launcher
