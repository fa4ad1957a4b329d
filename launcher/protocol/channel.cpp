#include "launcher/protocol/channel.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "common/socket.h"
#include "common/text.h"
#include "launcher/protocol/hmac.h"

namespace allstep::launcher {
namespace {

/// Room for the last words of every worker of a node.
constexpr std::size_t kMostUnsent = kLongestMessage / 2 * kMostWorkersPerNode;

}  // namespace

Channel::Channel(FileDescriptor socket, Duration handshake_limit)
    : socket_(std::move(socket)),
      silence_(handshake_limit),
      heard_at_(Clock::now()),
      sent_at_(std::chrono::steady_clock::now()) {
  net::set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
}

void Channel::keep_alive(Duration heartbeat, Duration silence) {
  heartbeat_ = heartbeat;
  silence_ = silence;
  heard_at_ = Clock::now();
}

void Channel::send(const Message& message) {
  if (fault_) return;
  outgoing_ += encode(message);
  sent_at_ = std::chrono::steady_clock::now();
  flush();
  if (outgoing_.size() > kMostUnsent) fail("it does not read what it is sent");
}

void Channel::flush() {
  if (outgoing_.empty()) return;
  // If this fails for good, the next read says why, after what the peer said last.
  const auto count = ::send(socket_.get(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL);
  if (count > 0) outgoing_.erase(0, count);
}

void Channel::watch(Poller& poller) const {
  poller.watch(socket_.get(), outgoing_.empty() ? POLLIN : POLLIN | POLLOUT);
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
  if (poller.ready(socket_.get()) || now >= heard_at_ + silence_) {
    flush();
    read_into(messages);
  }
  if (messages.empty() && now >= heard_at_ + silence_) {
    fail(concat("it has not answered for ", in_seconds(silence_), " s"));
  }
  if (heartbeat_ && until_heartbeat().count() <= 0) send(Heartbeat{});
  return messages;
}

void Channel::read_into(std::vector<Message>& messages) {
  std::array<char, kLongestMessage> buffer;
  const auto count = recv(socket_.get(), buffer.data(), buffer.size(), 0);
  if (count == 0) return fail("it closed the connection");
  if (count < 0) {
    if (errno != EAGAIN && errno != EINTR) fail(std::strerror(errno));
    return;
  }
  if (heartbeat_) heard_at_ = Clock::now();
  incoming_.append(buffer.data(), count);
  std::string_view unread = incoming_;
  try {
    while (auto message = decode(unread)) {
      if (!std::holds_alternative<Heartbeat>(*message)) messages.push_back(std::move(*message));
    }
  } catch (const Error& error) {
    fail(error.what());
  }
  incoming_.erase(0, incoming_.size() - unread.size());
}

void Channel::fail(const std::string& why) {
  if (!fault_) fault_ = why;
  socket_ = {};
}

std::string node_proof(const std::string& secret, const Hello& hello, Join join) {
  join.proof.clear();
  return hmac(secret, "node" + encode(hello) + encode(join));
}

std::string coordinator_proof(const std::string& secret, const Join& join) {
  return hmac(secret, "coordinator" + encode(join));
}

}  // namespace allstep::launcher
