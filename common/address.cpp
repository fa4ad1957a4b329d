#include "common/address.h"

#include <allstep/error.h>
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <memory>
#include <system_error>

#include "common/host.h"
#include "common/text.h"

namespace allstep::detail::net {
namespace {

[[noreturn]] void throw_system_error() { throw std::system_error(errno, std::generic_category()); }

Address copy_address(const void* source, std::size_t size) {
  Address address{.size = static_cast<socklen_t>(size)};
  std::memcpy(&address.storage, source, size);
  return address;
}

int get_option(int socket, int name) {
  int value = -1;
  socklen_t length = sizeof value;
  getsockopt(socket, SOL_SOCKET, name, &value, &length);
  return value;
}

bool is_ipv6(std::string_view text) {
  in6_addr ignored{};
  return inet_pton(AF_INET6, std::string(text.substr(0, text.find('%'))).c_str(), &ignored) == 1;
}

}  // namespace

Endpoint parse_endpoint(std::string_view text) {
  std::string_view host = trim(text);
  if (host.starts_with('@')) return {std::string(host)};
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
                                     printable(host) == host &&
                                     host.find_first_of("[]/, \t") == std::string_view::npos;
  if (!well_formed)
    throw Error(concat('\'', printable(text), "' is not HOST, HOST:PORT or [IPV6]:PORT"));
  Endpoint endpoint{std::string(host)};
  if (!port) return endpoint;
  endpoint.port = to_number<std::uint16_t>(*port);
  if (endpoint.port) return endpoint;
  throw Error(concat('\'', text, "' has no port from 0 to 65535 after its colon"));
}

std::string name_endpoint(const std::string& host, int port) {
  if (host.starts_with('@')) return host;
  return contains(host, ":") ? concat('[', host, "]:", port) : concat(host, ':', port);
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> digits{};
  getnameinfo(get(), size, digits.data(), digits.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string_view text = digits.data();
  return std::string(text.starts_with("::ffff:") && contains(text, ".") ? text.substr(7) : text);
}

int Address::port() const {
  if (family() != AF_INET && family() != AF_INET6) return 0;
  sockaddr_in address{};  // IPv6 has its port in the same place.
  std::memcpy(&address, &storage, sizeof address);
  return ntohs(address.sin_port);
}

Address abstract_address(std::string_view name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t copied = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return copy_address(&address, offsetof(sockaddr_un, sun_path) + 1 + copied);
}

Address local_address(int socket) {
  Address address;
  getsockname(socket, address.get(), &address.size);
  return address;
}

std::vector<Address> resolve(const std::string& host, int port) {
  if (host.starts_with('@')) return {abstract_address(std::string_view(host).substr(1))};
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const char* name = host == "localhost" ? "127.0.0.1" : host.c_str();
  if (const int error = getaddrinfo(name, std::to_string(port).c_str(), &hints, &first)) {
    throw Error(concat("cannot resolve ", host, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(copy_address(entry->ai_addr, entry->ai_addrlen));
  }
  return addresses;
}

Address every_interface(int port) {
  return resolve(open_socket(AF_INET6) ? "::" : "0.0.0.0", port).front();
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

bool is_this_machine(const std::string& host) {
  if (is_local(host) || host == host_name()) return true;
  try {
    return std::ranges::any_of(resolve(host, 0),
                               [](const Address& address) { return is_this_machine(address); });
  } catch (const Error&) {
    return false;  // Perhaps a machine that has not come up yet.
  }
}

bool is_this_machine(const Address& address) {
  return bind(open_socket(address.family()).get(), address.get(), address.size) == 0;
}

std::string listening_host(const std::string& host) {
  in_addr four{};
  const bool is_numeric = inet_pton(AF_INET, host.c_str(), &four) == 1 || is_ipv6(host);
  return is_local(host) || (is_numeric && is_this_machine(host)) ? host : "";
}

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw_system_error();
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || (entry->ifa_flags & IFF_UP) == 0) continue;
    const std::size_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    interfaces.push_back({entry->ifa_name, (entry->ifa_flags & IFF_LOOPBACK) != 0,
                          copy_address(entry->ifa_addr, size)});
  }
  return interfaces;
}

std::vector<std::string> interface_addresses() {
  std::vector<Interface> interfaces;
  try {
    interfaces = list_interfaces();
  } catch (const std::system_error&) {
    return {};
  }
  std::vector<std::string> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const Interface& each : interfaces) {
      if (each.loopback || each.address.family() != family) continue;
      const bool link_local = contains(each.address.host(), "%");
      if (!link_local) addresses.push_back(each.address.host());
    }
  }
  return addresses;
}

bool listens_here(int port) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int socket = std::stoi(entry.path().filename());
    if (get_option(socket, SO_ACCEPTCONN) != 1) continue;
    const Address address = local_address(socket);
    if (address.family() != AF_UNIX && address.port() == port) return true;
  }
  return false;
}

FileDescriptor open_socket(int family, int type) {
  return FileDescriptor(socket(family, type | SOCK_CLOEXEC, 0));
}

void set_option(const FileDescriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

FileDescriptor bind_to(const Address& address) {
  FileDescriptor socket = open_socket(address.family());
  if (!socket) throw_system_error();
  if (address.family() == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Set before binding, it lets a named port be taken over from connections that are closing. For
  // port 0 it is set after, so that the kernel picks one that is shared with nobody.
  if (address.port() != 0) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(socket.get(), address.get(), address.size) != 0) throw_system_error();
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  return socket;
}

FileDescriptor listen_on(const Address& address) {
  FileDescriptor socket = bind_to(address);
  if (listen(socket.get(), SOMAXCONN) != 0) throw_system_error();
  return socket;
}

FileDescriptor accept_from(const FileDescriptor& listener, Address* peer) {
  return FileDescriptor(accept4(listener.get(), peer != nullptr ? peer->get() : nullptr,
                                peer != nullptr ? &peer->size : nullptr,
                                SOCK_NONBLOCK | SOCK_CLOEXEC));
}

FileDescriptor begin_connecting(const Address& address) {
  FileDescriptor socket = open_socket(address.family());
  if (!socket) return socket;
  // The kernel may give this socket the very port that the server is about to ask for.
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    const int error = errno;
    socket = {};
    errno = error;
  }
  return socket;
}

bool has_connected(const FileDescriptor& socket) {
  if (get_option(socket.get(), SO_ERROR) != 0) return false;
  // Retrying a free local port can end with the kernel picking that very port as our own.
  const Address own = local_address(socket.get());
  Address peer;
  getpeername(socket.get(), peer.get(), &peer.size);
  return own.size != peer.size || std::memcmp(own.get(), peer.get(), own.size) != 0;
}

bool is_same_user(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

}  // namespace allstep::detail::net
