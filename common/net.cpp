#include "common/net.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <memory>
#include <span>
#include <system_error>

namespace allstep::detail::net {
namespace {

/// The most that may wait in a link's inbox.
constexpr std::size_t kInboxLimit = std::size_t{16} << 20;
constexpr std::size_t kStrangerInboxLimit = 4096;
constexpr Seconds kStrangerStay{60};

struct Address {
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }

  sockaddr_storage storage{};
  socklen_t length = 0;
};

template <typename Socket>
Address make_address(const Socket* socket, socklen_t length) {
  Address address{.length = length};
  std::memcpy(&address.storage, socket, length);
  return address;
}

std::vector<Address> resolve(const std::string& host, int port) {
  if (host.starts_with('@')) {
    sockaddr_un abstract{.sun_family = AF_UNIX};
    const std::size_t copied = host.copy(abstract.sun_path + 1, sizeof abstract.sun_path - 1, 1);
    return {make_address(&abstract, offsetof(sockaddr_un, sun_path) + 1 + copied)};
  }
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const char* name = host == "localhost" ? "127.0.0.1" : host.c_str();
  if (getaddrinfo(name, std::to_string(port).c_str(), &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    addresses.push_back(make_address(each->ai_addr, each->ai_addrlen));
  }
  return addresses;
}

FileDescriptor new_socket(int family) {
  return FileDescriptor(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

void set_option(const FileDescriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

int get_option(int socket, int name) {
  int value = -1;
  socklen_t length = sizeof value;
  getsockopt(socket, SOL_SOCKET, name, &value, &length);
  return value;
}

/// An IPv4 address also fits, and has its port in the same place.
sockaddr_in6 address_of(int socket, decltype(&getsockname) ask) {
  sockaddr_in6 address{};
  socklen_t length = sizeof address;
  ask(socket, reinterpret_cast<sockaddr*>(&address), &length);
  return address;
}

/// Retrying a free local port can end with the kernel picking that very port as our own.
bool is_connected_to_itself(int socket) {
  const sockaddr_in6 own = address_of(socket, getsockname);
  const sockaddr_in6 peer = address_of(socket, getpeername);
  return std::memcmp(&own, &peer, sizeof own) == 0;
}

void wait_for(std::span<pollfd> interests, Seconds limit) {
  const double milliseconds = std::clamp(std::ceil(limit.count() * 1e3), 0.0, 1e9);
  poll(interests.data(), interests.size(), static_cast<int>(milliseconds));
}

FileDescriptor listen_on(const std::string& host, int port) {
  const std::vector<Address> addresses = resolve(host, port);
  if (addresses.empty()) throw std::system_error(EADDRNOTAVAIL, std::generic_category());
  const Address& address = addresses.front();
  FileDescriptor socket = new_socket(address.family());
  if (!socket) throw std::system_error(errno, std::generic_category());
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(socket.get(), address.get(), address.length) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return socket;
}

FileDescriptor listen_everywhere(int port) {
  try {
    return listen_on("::", port);
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::address_in_use) throw;
    return listen_on("0.0.0.0", port);
  }
}

void make_room_for(int descriptors) {
  constexpr rlim_t kOtherUses = 512;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= descriptors + kOtherUses) return;
  limit.rlim_cur = std::min(limit.rlim_max, limit.rlim_cur + descriptors);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

Bell::Bell() : fd_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (!fd_) throw std::system_error(errno, std::generic_category(), "eventfd");
}

void Bell::ring() const { eventfd_write(fd_.get(), 1); }

void Bell::reset() const {
  eventfd_t count = 0;
  eventfd_read(fd_.get(), &count);
}

Link::Link(FileDescriptor socket) : socket_(std::move(socket)) {
  set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
}

Link Link::connect(const std::string& host, int port, Seconds limit) {
  for (const Address& address : resolve(host, port)) {
    FileDescriptor socket = new_socket(address.family());
    if (::connect(socket.get(), address.get(), address.length) != 0 && errno != EINPROGRESS) {
      continue;
    }
    pollfd interest{socket.get(), POLLOUT, 0};
    wait_for({&interest, 1}, limit);
    if (interest.revents != 0 && get_option(socket.get(), SO_ERROR) == 0 &&
        !is_connected_to_itself(socket.get())) {
      return Link(std::move(socket));
    }
  }
  return {};
}

void Link::send(std::string_view bytes) {
  if (!open()) return;
  outbox_ += bytes;
  flush();
}

void Link::flush() {
  if (outbox_.empty()) return;
  const ssize_t sent = ::send(socket_.get(), outbox_.data(), outbox_.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    outbox_.erase(0, sent);
  } else if (errno != EAGAIN && errno != EINTR) {
    outbox_.clear();  // The link stays open until the peer's last words have been read.
  }
}

void Link::wait(Seconds limit, const Bell* bell) {
  std::array interests{interest(), bell != nullptr ? bell->interest() : pollfd{-1, 0, 0}};
  wait_for(interests, limit);
  if (bell != nullptr && interests[1].revents != 0) bell->reset();
  pump();
}

void Link::pump() {
  if (open()) flush();
  std::array<char, 16384> chunk;
  // A fast sender must not fill the inbox before the owner has had a look.
  for (int turn = 0; open() && turn < 64; ++turn) {
    const ssize_t count = recv(socket_.get(), chunk.data(), chunk.size(), 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count <= 0 || inbox_.size() > kInboxLimit) return close();
    inbox_.append(chunk.data(), count);
  }
}

pollfd Link::interest() const {
  return {socket_.get(), static_cast<short>(outbox_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

Server::Server(const std::string& host, int port, int expected_clients)
    : listener_(host.empty() ? listen_everywhere(port) : listen_on(host, port)),
      port_(host.starts_with('@') ? 0 : ntohs(address_of(listener_.get(), getsockname).sin6_port)) {
  make_room_for(expected_clients);
}

void Server::serve(Seconds limit, const Bell& bell, const std::function<void(Client&)>& handle) {
  std::vector<pollfd> interests{bell.interest(), {listener_.get(), POLLIN, 0}};
  for (const Client& client : clients_) interests.push_back(client.link.interest());
  wait_for(interests, limit);
  if (interests[0].revents != 0) bell.reset();

  auto interest = interests.begin() + 2;
  for (Client& client : clients_) {
    if ((interest++)->revents == 0) continue;
    client.link.pump();
    handle(client);
  }
  const auto now = std::chrono::steady_clock::now();
  clients_.remove_if([&](Client& client) {
    const bool nuisance =
        client.link.inbox().size() > kStrangerInboxLimit || now - client.since > kStrangerStay;
    return !client.link.open() || (client.id < 0 && nuisance);
  });
  while (interests[1].revents != 0) {
    FileDescriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket) break;
    clients_.push_back({Link(std::move(socket))});
  }
}

bool is_local(const std::string& host) {
  in_addr four{};
  in6_addr six{};
  if (inet_pton(AF_INET, host.c_str(), &four) == 1) {
    return ntohl(four.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  if (inet_pton(AF_INET6, host.c_str(), &six) == 1) return IN6_IS_ADDR_LOOPBACK(&six);
  return host == "localhost" || host.starts_with('@');
}

std::vector<std::string> interface_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<std::string> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      const bool usable = (each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP;
      if (!usable || each->ifa_addr == nullptr || each->ifa_addr->sa_family != family) continue;
      std::array<char, NI_MAXHOST> text{};
      getnameinfo(each->ifa_addr, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                  text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
      const bool link_local = std::strchr(text.data(), '%') != nullptr;
      if (!link_local) addresses.emplace_back(text.data());
    }
  }
  return addresses;
}

bool listens_here(int port) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int fd = std::stoi(entry.path().filename());
    if (get_option(fd, SO_ACCEPTCONN) != 1) continue;
    const sockaddr_in6 address = address_of(fd, getsockname);
    if (address.sin6_family != AF_UNIX && ntohs(address.sin6_port) == port) return true;
  }
  return false;
}

}  // namespace allstep::detail::net
