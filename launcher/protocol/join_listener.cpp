#include "launcher/protocol/join_listener.h"

#include "common/hmac.h"
#include "common/host.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeToJoin = 10s;
/// Connections that have not yet proved anything. The oldest makes way for a new one.
constexpr std::size_t kMostStrangers = 256;

}  // namespace

void JoinListener::watch(Poller& poller) const {
  poller.watch(listener_.interest());
  for (const Caller& stranger : strangers_) stranger.channel.watch(poller);
}

std::vector<JoinListener::Caller> JoinListener::receive(const Poller& poller) {
  std::vector<Caller> callers;
  for (auto next = strangers_.begin(); next != strangers_.end();) {
    const auto stranger = next++;
    const std::vector<Message> messages = stranger->channel.receive(poller);
    if (messages.empty() && !stranger->channel.fault()) continue;
    if (!stranger->channel.fault() && std::holds_alternative<Join>(messages[0])) {
      const Join& join = stranger->join = std::get<Join>(messages[0]);
      stranger->knows_secret = same_digest(join.proof, node_proof(secret_, stranger->hello, join));
      callers.push_back(std::move(*stranger));
    }
    strangers_.erase(stranger);
  }
  if (poller.ready(listener_.interest().fd)) accept_one();
  return callers;
}

Channel JoinListener::welcome(Caller& caller, Duration heartbeat, Duration silence) const {
  caller.channel.keep_alive(heartbeat, silence);
  caller.channel.send(Welcome{coordinator_proof(secret_, caller.join),
                              static_cast<int>(heartbeat.count()),
                              static_cast<int>(silence.count())});
  return std::move(caller.channel);
}

void JoinListener::accept_one() {
  net::Address from;
  std::optional<net::Socket> socket = listener_.accept(&from);
  if (!socket) return;
  if (strangers_.size() >= kMostStrangers) strangers_.pop_front();
  strangers_.push_back({Channel(std::move(*socket), kTimeToJoin), from.host(),
                        Hello{.challenge = random_bytes(16)}});
  strangers_.back().channel.send(strangers_.back().hello);
}

}  // namespace allstep::launcher
