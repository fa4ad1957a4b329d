#include "common/socket.h"

#include <allstep/error.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <system_error>
#include <vector>

namespace allstep::detail::net {
namespace {

/// The most that may wait in a socket's inbox.
constexpr std::size_t kInboxLimit = std::size_t{16} << 20;
constexpr std::size_t kStrangerInboxLimit = 4096;
constexpr Seconds kStrangerStay{60};
/// How many strangers a server holds beyond its expected clients. The oldest makes way.
constexpr int kSpareStrangers = 256;
/// A client gets a turn to speak before later ones can crowd it out.
constexpr int kAcceptsPerTurn = 32;

std::vector<Address> addresses_if_any(const std::string& host, int port) {
  try {
    return resolve(host, port);
  } catch (const Error&) {
    return {};
  }
}

Address listening_address(const std::string& host, int port) {
  if (host.empty()) return every_interface(port);
  const std::vector<Address> addresses = addresses_if_any(host, port);
  if (addresses.empty()) throw std::system_error(EADDRNOTAVAIL, std::generic_category());
  return addresses.front();
}

void make_room_for(int descriptors) {
  constexpr rlim_t kOtherUses = 512;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= descriptors + kOtherUses) return;
  limit.rlim_cur = std::min(limit.rlim_max, limit.rlim_cur + descriptors);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

void wait_for(std::span<pollfd> interests, Seconds limit) {
  const double milliseconds = std::clamp(std::ceil(limit.count() * 1e3), 0.0, 1e9);
  poll(interests.data(), interests.size(), static_cast<int>(milliseconds));
}

Wakeup::Wakeup() : fd_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (!fd_) throw std::system_error(errno, std::generic_category(), "eventfd");
}

void Wakeup::notify() const { eventfd_write(fd_.get(), 1); }

void Wakeup::reset() const {
  eventfd_t count = 0;
  eventfd_read(fd_.get(), &count);
}

Socket::Socket(FileDescriptor socket) : descriptor_(std::move(socket)) {
  set_option(descriptor_, IPPROTO_TCP, TCP_NODELAY, 1);
}

Socket Socket::connect(const std::string& host, int port, Seconds limit) {
  for (const Address& address : addresses_if_any(host, port)) {
    FileDescriptor socket = begin_connecting(address);
    if (!socket) continue;
    pollfd interest{socket.get(), POLLOUT, 0};
    wait_for({&interest, 1}, limit);
    if (interest.revents != 0 && has_connected(socket) &&
        (address.family() != AF_UNIX || is_same_user(socket))) {
      return Socket(std::move(socket));
    }
  }
  return {};
}

void Socket::send(std::string_view bytes) {
  if (!open()) return;
  outbox_ += bytes;
  flush();
}

void Socket::flush() {
  if (outbox_.empty()) return;
  const ssize_t sent = ::send(descriptor_.get(), outbox_.data(), outbox_.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    outbox_.erase(0, sent);
  } else if (errno != EAGAIN && errno != EINTR) {
    outbox_.clear();  // The socket stays open until the peer's last words have been read.
  }
}

void Socket::wait(Seconds limit, const Wakeup* wakeup) {
  std::array interests{interest(), wakeup != nullptr ? wakeup->interest() : pollfd{-1, 0, 0}};
  wait_for(interests, limit);
  if (wakeup != nullptr && interests[1].revents != 0) wakeup->reset();
  pump();
}

void Socket::pump(int reads) {
  if (open()) flush();
  std::array<char, 16384> chunk;
  for (int turn = 0; open() && turn < reads; ++turn) {
    const ssize_t count = recv(descriptor_.get(), chunk.data(), chunk.size(), 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count < 0) error_ = errno;
    if (count <= 0 || inbox_.size() > kInboxLimit) return close();
    inbox_.append(chunk.data(), count);
  }
}

pollfd Socket::interest() const {
  return {descriptor_.get(), static_cast<short>(outbox_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

Listener::Listener(const Address& address)
    : descriptor_(listen_on(address)), address_(local_address(descriptor_.get())) {}

Listener::Listener(const std::string& host, int port) : Listener(listening_address(host, port)) {}

pollfd Listener::interest() const {
  return {std::chrono::steady_clock::now() >= resumes_at_ ? descriptor_.get() : -1, POLLIN, 0};
}

std::optional<Socket> Listener::accept(Address* peer) {
  while (FileDescriptor socket = accept_from(descriptor_, peer)) {
    if (address_.family() != AF_UNIX || is_same_user(socket)) return Socket(std::move(socket));
  }
  if (errno == EMFILE || errno == ENFILE) {
    resumes_at_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  }
  return std::nullopt;
}

Server::Server(int expected_clients) : most_strangers_(expected_clients + kSpareStrangers) {
  make_room_for(most_strangers_);
}

int Server::listen(Listener listener) {
  return listeners_.emplace_back(std::move(listener)).port();
}

void Server::serve(Seconds limit, const Wakeup& wakeup,
                   const std::function<void(Client&)>& handle) {
  std::vector<pollfd> interests{wakeup.interest()};
  for (const Listener& listener : listeners_) interests.push_back(listener.interest());
  for (const Client& client : clients_) interests.push_back(client.socket.interest());
  wait_for(interests, limit);
  if (interests[0].revents != 0) wakeup.reset();

  auto interest = interests.begin() + 1 + std::ssize(listeners_);
  for (Client& client : clients_) {
    if ((interest++)->revents == 0) continue;
    client.socket.pump();
    handle(client);
  }
  const auto now = std::chrono::steady_clock::now();
  clients_.remove_if([&](Client& client) {
    const bool nuisance =
        client.socket.inbox().size() > kStrangerInboxLimit || now - client.since > kStrangerStay;
    return !client.socket.open() || (client.id < 0 && nuisance);
  });
  for (std::size_t index = 0; index < listeners_.size(); ++index) {
    if (interests[1 + index].revents != 0) accept_some(listeners_[index]);
  }
}

void Server::accept_some(Listener& listener) {
  const auto is_stranger = [](const Client& client) { return client.id < 0; };
  for (int count = 0; count < kAcceptsPerTurn; ++count) {
    std::optional<Socket> socket = listener.accept();
    if (!socket) break;
    clients_.push_back({std::move(*socket)});
  }
  for (auto count = std::ranges::count_if(clients_, is_stranger); count > most_strangers_;
       --count) {
    clients_.erase(std::ranges::find_if(clients_, is_stranger));
  }
}

}  // namespace allstep::detail::net
