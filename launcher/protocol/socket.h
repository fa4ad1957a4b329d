#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/process/posix.h"

namespace allstep::launcher {

struct Endpoint {
  /// A name or an address, without brackets.
  std::string host;
  std::optional<int> port;
};

/// Parses "host", "host:port", "[v6]", "[v6]:port" or a bare "v6". `flag` is for errors.
Endpoint parse_endpoint(std::string_view text, std::string_view flag);

/// "host:port" or "[v6]:port".
std::string name_endpoint(const std::string& host, int port);

/// An IPv4 or IPv6 socket address.
struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  /// In digits.
  std::string host() const;
  int port() const;
};

/// Asks DNS only for a name other than localhost. Throws an Error if there is no address.
std::vector<Address> resolve(const std::string& host, int port);

bool is_loopback(const std::string& host);
bool is_this_machine(const std::string& host);

/// A TCP port that is kept for a job. It is bound, so that the kernel gives it to nobody else, but
/// in such a way that rank 0 or `listen` can still listen on it.
class Port {
 public:
  /// Port 0: any free one. Returns nothing if another launcher has the port, and throws an Error if
  /// another program has.
  static std::optional<Port> reserve(int number);

  int number() const { return number_; }
  /// Listens on all interfaces, since a machine often knows itself by another address than its
  /// peers do, unless `own_address` is a loopback address.
  Descriptor listen(const std::string& own_address) const;

 private:
  Port() = default;

  int number_ = 0;
  Descriptor socket_;
  Descriptor claim_;
};

/// Begins to connect without blocking. Returns no socket, with errno set, if that fails at once.
Descriptor begin_connecting(const Address& address);

}  // namespace allstep::launcher
