#include "launcher/protocol/channel.h"

#include <cstring>

#include "common/hmac.h"
#include "common/text.h"

namespace allstep::launcher {
namespace {

/// Room for the last words of every worker of a node.
constexpr std::size_t kMostUnsent = kLongestMessage / 2 * kMostWorkersPerNode;

}  // namespace

Channel::Channel(net::Socket socket, Duration handshake_limit)
    : socket_(std::move(socket)),
      silence_(handshake_limit),
      heard_at_(Clock::now()),
      sent_at_(std::chrono::steady_clock::now()) {}

void Channel::keep_alive(Duration heartbeat, Duration silence) {
  heartbeat_ = heartbeat;
  silence_ = silence;
  heard_at_ = Clock::now();
}

void Channel::send(const Message& message) {
  if (fault_) return;
  socket_.send(encode(message));
  sent_at_ = std::chrono::steady_clock::now();
  if (socket_.unsent_bytes() > kMostUnsent) fail("it does not read what it is sent");
}

void Channel::watch(Poller& poller) const {
  poller.watch(socket_.interest());
  poller.wake_at(fault_ ? Time() : heard_at_ + silence_);
  if (heartbeat_) poller.wake_at(Clock::now() + until_heartbeat());
}

Time::duration Channel::until_heartbeat() const {
  return sent_at_ + *heartbeat_ - std::chrono::steady_clock::now();
}

std::vector<Message> Channel::receive(const Poller& poller) {
  std::vector<Message> messages;
  if (fault_) return messages;
  const Time now = Clock::now();
  // This process may be the one that was held up, so it looks once more before it gives up.
  if (poller.ready(socket_.interest().fd) || now >= heard_at_ + silence_) read_into(messages);
  if (messages.empty() && now >= heard_at_ + silence_) {
    fail(concat("it has not answered for ", in_seconds(silence_), " s"));
  }
  if (heartbeat_ && until_heartbeat().count() <= 0) send(Heartbeat{});
  return messages;
}

void Channel::read_into(std::vector<Message>& messages) {
  std::string& inbox = socket_.inbox();
  const std::size_t known = inbox.size();
  socket_.pump(/*reads=*/1);
  if (!socket_.open()) {
    return fail(socket_.error() != 0 ? std::strerror(socket_.error()) : "it closed the connection");
  }
  if (heartbeat_ && inbox.size() > known) heard_at_ = Clock::now();
  std::string_view unread = inbox;
  try {
    while (auto message = decode(unread)) {
      if (!std::holds_alternative<Heartbeat>(*message)) messages.push_back(std::move(*message));
    }
  } catch (const Error& error) {
    fail(error.what());
  }
  inbox.erase(0, inbox.size() - unread.size());
}

void Channel::fail(const std::string& why) {
  if (!fault_) fault_ = why;
  socket_.close();
}

std::string node_proof(const std::string& secret, const Hello& hello, Join join) {
  join.proof.clear();
  return hmac(secret, "node" + encode(hello) + encode(join));
}

std::string coordinator_proof(const std::string& secret, const Join& join) {
  return hmac(secret, "coordinator" + encode(join));
}

std::string workers_secret(const std::string& secret, const std::string& nonce) {
  return to_hex(hmac(secret, "workers" + nonce));
}

}  // namespace allstep::launcher
