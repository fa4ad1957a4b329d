#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/socket.h"
#include "launcher/process/poller.h"
#include "launcher/process/posix.h"
#include "launcher/protocol/message.h"

namespace allstep::launcher {

/// Carries messages between two launchers. It holds a bounded number of bytes, and breaks when the
/// peer falls silent.
class Channel {
 public:
  /// Until `keep_alive` is called, the channel breaks after `handshake_limit` whatever arrives.
  Channel(net::Socket socket, Duration handshake_limit);

  void keep_alive(Duration heartbeat, Duration silence);
  void send(const Message& message);
  void watch(Poller& poller) const;
  /// The messages that have come, without heartbeats.
  std::vector<Message> receive(const Poller& poller);

  /// The address of this machine that the connection uses.
  std::string local_host() const { return net::local_address(socket_.interest().fd).host(); }

  /// Why the channel has broken, if it has.
  const std::optional<std::string>& fault() const { return fault_; }
  void fail(const std::string& why);

 private:
  Time::duration until_heartbeat() const;
  void read_into(std::vector<Message>& messages);

  net::Socket socket_;
  std::optional<Duration> heartbeat_;
  Duration silence_;
  Time heard_at_;
  /// The last send, in real time, since the peer's clock may run while ours stands still.
  std::chrono::steady_clock::time_point sent_at_;
  std::optional<std::string> fault_;
};

/// What each side shows to prove that it knows the secret, without giving the secret away.
std::string node_proof(const std::string& secret, const Hello& hello, Join join);
std::string coordinator_proof(const std::string& secret, const Join& join);

/// What one generation's workers prove at their ports. Every launcher works it out from a Start's
/// nonce, so it never travels, and it does not give the launchers' secret away.
std::string workers_secret(const std::string& secret, const std::string& nonce);

}  // namespace allstep::launcher
