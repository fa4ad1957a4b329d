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

  /// Without a socket it only finishes with those who have connected.
  void listen_on(FileDescriptor socket) { socket_ = std::move(socket); }
  bool is_listening() const { return static_cast<bool>(socket_); }

  void watch(Poller& poller) const;
  /// Those whose Join has come since the last call.
  std::vector<Caller> receive(const Poller& poller);
  /// Lets one of them in, and returns its channel.
  Channel welcome(Caller& caller, Duration heartbeat, Duration silence) const;

 private:
  void accept_one();

  std::string secret_;
  FileDescriptor socket_;
  Time accept_from_;
  std::list<Caller> strangers_;
};

}  // namespace allstep::launcher
