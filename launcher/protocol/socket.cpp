#include "launcher/protocol/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "launcher/process/text.h"

namespace allstep::launcher {
namespace {

Descriptor tcp_socket(int family) {
  return Descriptor(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

void set_option(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

bool is_ipv6(std::string_view text) {
  in6_addr ignored{};
  return inet_pton(AF_INET6, std::string(text.substr(0, text.find('%'))).c_str(), &ignored) == 1;
}

[[noreturn]] void throw_port_error(int port) {
  if (errno == EADDRINUSE) throw Error(concat("port ", port, " is in use by another program"));
  throw_errno(concat("use port ", port));
}

Descriptor bound_socket(const Address& address) {
  Descriptor socket = tcp_socket(address.storage.ss_family);
  if (!socket) throw_errno("open a socket");
  if (address.storage.ss_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Set before binding, it lets a named port be taken over from connections that are closing. For
  // port 0 it is set after, so that the kernel picks one that is shared with nobody.
  if (address.port() != 0) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(socket.get(), address.get(), address.size) != 0) throw_port_error(address.port());
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  return socket;
}

/// Both families, on a kernel that has both.
Address every_interface(int port) {
  return resolve(tcp_socket(AF_INET6) ? "::" : "0.0.0.0", port).front();
}

/// Two sockets that do not listen can share a port, so launchers also take a name in the abstract
/// namespace, which like ports belongs to the network namespace and ends with its owner.
Descriptor claim(int port) {
  Descriptor owner(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!owner) throw_errno("open a socket");
  sockaddr_un address{.sun_family = AF_UNIX};
  concat("allstep-port-", port).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  if (bind(owner.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) return owner;
  if (errno != EADDRINUSE) throw_port_error(port);
  return {};
}

}  // namespace

Endpoint parse_endpoint(std::string_view text, std::string_view flag) {
  const auto refuse = [&](std::string_view why) {
    return UsageError(concat(flag, ": '", text, "' ", why));
  };
  std::string_view host = trim(text);
  std::optional<std::string_view> port;
  if (const auto colon = host.rfind(':');
      colon != std::string_view::npos && !host.ends_with(']') && !is_ipv6(host)) {
    port = host.substr(colon + 1);
    host = host.substr(0, colon);
  }
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const bool well_formed = bracketed || contains(host, ":")
                               ? is_ipv6(host)
                               : !host.empty() && !host.starts_with('-') &&
                                     host.find_first_of("[]/, \t") == std::string_view::npos;
  if (!well_formed) throw refuse("is not HOST, HOST:PORT or [IPV6]:PORT");
  Endpoint endpoint{std::string(host)};
  if (port) {
    endpoint.port = to_number<std::uint16_t>(*port);
    if (!endpoint.port) throw refuse("has no port from 0 to 65535 after its colon");
  }
  return endpoint;
}

std::string name_endpoint(const std::string& host, int port) {
  return contains(host, ":") ? concat('[', host, "]:", port) : concat(host, ':', port);
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> digits{};
  getnameinfo(get(), size, digits.data(), digits.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string_view text = digits.data();
  return std::string(text.starts_with("::ffff:") && contains(text, ".") ? text.substr(7) : text);
}

int Address::port() const {
  return ntohs(storage.ss_family == AF_INET6
                   ? reinterpret_cast<const sockaddr_in6*>(&storage)->sin6_port
                   : reinterpret_cast<const sockaddr_in*>(&storage)->sin_port);
}

std::vector<Address> resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const char* name = host == "localhost" ? "127.0.0.1" : host.c_str();
  if (const int error = getaddrinfo(name, std::to_string(port).c_str(), &hints, &first)) {
    throw Error(concat("cannot resolve ", host, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    Address& address = addresses.emplace_back(Address{.size = entry->ai_addrlen});
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
  }
  return addresses;
}

bool is_loopback(const std::string& host) {
  in_addr address{};
  return host == "localhost" || host == "::1" ||
         (inet_pton(AF_INET, host.c_str(), &address) == 1 && ntohl(address.s_addr) >> 24 == 127);
}

bool is_this_machine(const std::string& host) {
  if (is_loopback(host) || host == host_name()) return true;
  try {
    return std::ranges::any_of(resolve(host, 0), [](const Address& address) {
      return bind(tcp_socket(address.storage.ss_family).get(), address.get(), address.size) == 0;
    });
  } catch (const Error&) {
    return false;  // Perhaps a machine that has not come up yet.
  }
}

std::optional<Port> Port::reserve(int number) {
  Port port;
  if (number != 0) {
    port.claim_ = claim(number);
    if (!port.claim_) return std::nullopt;
  }
  port.socket_ = bound_socket(every_interface(number));
  Address address;
  getsockname(port.socket_.get(), address.get(), &address.size);
  port.number_ = address.port();
  if (number == 0) port.claim_ = claim(port.number_);
  return port;
}

Descriptor Port::listen(const std::string& own_address) const {
  Descriptor socket = bound_socket(is_loopback(own_address) ? resolve(own_address, number_).front()
                                                            : every_interface(number_));
  if (::listen(socket.get(), SOMAXCONN) != 0) throw_port_error(number_);
  return socket;
}

Descriptor begin_connecting(const Address& address) {
  Descriptor socket = tcp_socket(address.storage.ss_family);
  // The kernel may give this socket the very port that the coordinator is about to ask for.
  if (socket) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (socket && connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    const int error = errno;
    socket = {};
    errno = error;
  }
  return socket;
}

}  // namespace allstep::launcher
