#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/file_descriptor.h"

// Addresses and bare sockets, none of which blocks unless it says so. A host "@name" is an abstract
// Unix socket: it needs no port, is no file, and vanishes with its owner.
namespace allstep::detail::net {

struct Endpoint {
  /// A name or an address, without brackets.
  std::string host;
  std::optional<int> port;
};

/// Parses "host", "host:port", "[v6]", "[v6]:port", a bare "v6" or "@name". Throws an Error whose
/// message quotes the text.
Endpoint parse_endpoint(std::string_view text);

/// "host:port", "[v6]:port" or "@name".
std::string name_endpoint(const std::string& host, int port);

/// An IPv4, IPv6 or Unix socket address.
struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
  /// The numeric address, as text.
  std::string host() const;
  /// The port, or 0 for a Unix socket.
  int port() const;
};

/// `name` is without its "@".
Address abstract_address(std::string_view name);
Address local_address(int socket);

/// Asks DNS only for a name other than localhost. Throws an Error if there is no address.
std::vector<Address> resolve(const std::string& host, int port);

/// The address for listening on all interfaces: IPv4 and IPv6, on a kernel that has both.
Address every_interface(int port);

/// Whether `host` is "localhost", a numeric loopback address or a Unix socket. It looks nothing up.
bool is_local(const std::string& host);
bool is_this_machine(const std::string& host);
bool is_this_machine(const Address& address);

/// Where to listen for peers that call this machine `host`: there, if that is a numeric address of
/// this machine or is_local(). Otherwise "", for every interface, since a machine often takes its
/// name for another address than its peers do.
std::string listening_host(const std::string& host);

struct Interface {
  std::string name;
  bool loopback = false;
  Address address;
};

/// Each IPv4 and IPv6 address of the interfaces that are up. Throws std::system_error.
std::vector<Interface> list_interfaces();

/// The numeric addresses by which other hosts may reach this one, IPv4 first.
std::vector<std::string> interface_addresses();

/// Whether a socket of this very process listens on `port`.
bool listens_here(int port);

/// Returns no socket, with errno set, on failure.
FileDescriptor open_socket(int family, int type = SOCK_STREAM | SOCK_NONBLOCK);
void set_option(const FileDescriptor& socket, int level, int name, int value);

/// A stream socket that is bound, in such a way that another can still listen on its port. Throws
/// std::system_error.
FileDescriptor bind_to(const Address& address);
/// Throws std::system_error.
FileDescriptor listen_on(const Address& address);
/// Returns no socket, with errno set, if nobody is waiting.
FileDescriptor accept_from(const FileDescriptor& listener, Address* peer = nullptr);

/// Returns no socket, with errno set, if connecting fails at once.
FileDescriptor begin_connecting(const Address& address);
/// Whether a socket from begin_connecting(), which has become writable, has reached a peer.
bool has_connected(const FileDescriptor& socket);

/// Whether the other end of a Unix socket belongs to this process's user. Abstract sockets have no
/// permissions, so both ends must ask.
bool is_same_user(const FileDescriptor& socket);

}  // namespace allstep::detail::net
