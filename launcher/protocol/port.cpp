#include "launcher/protocol/port.h"

#include <system_error>

#include "common/address.h"
#include "common/text.h"

namespace allstep::launcher {
namespace {

[[noreturn]] void throw_port_error(int port, const std::system_error& error) {
  if (error.code() == std::errc::address_in_use) {
    throw Error(concat("port ", port, " is in use by another program"));
  }
  throw Error(concat("cannot use port ", port, ": ", error.code().message()));
}

/// Two sockets that do not listen can share a port, so launchers also take a name in the abstract
/// namespace, which like ports belongs to the network namespace and ends with its owner.
FileDescriptor claim(int port) {
  try {
    return net::bind_to(net::abstract_address(concat("allstep-port-", port)));
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::address_in_use) return {};
    throw;
  }
}

}  // namespace

std::optional<Port> Port::reserve(int number) {
  try {
    Port port;
    if (number != 0) {
      port.claim_ = claim(number);
      if (!port.claim_) return std::nullopt;
    }
    port.socket_ = net::bind_to(net::every_interface(number));
    port.number_ = net::local_address(port.socket_.get()).port();
    if (number == 0) port.claim_ = claim(port.number_);
    return port;
  } catch (const std::system_error& error) {
    throw_port_error(number, error);
  }
}

net::Listener Port::listen(const std::string& own_address, const std::string& endpoint) const {
  try {
    if (net::is_local(own_address)) return {own_address, number_};
    // The coordinator's node may call itself localhost while the others use its name.
    return {net::is_local(endpoint) ? "" : net::listening_host(endpoint), number_};
  } catch (const std::system_error& error) {
    throw_port_error(number_, error);
  }
}

}  // namespace allstep::launcher
