#pragma once

#include <optional>
#include <string>

#include "common/socket.h"
#include "launcher/errors.h"

namespace allstep::launcher {

/// A TCP port that is kept for a job. It is bound, so that the kernel gives it to nobody else, but
/// in such a way that rank 0 or `listen` can still listen on it.
class Port {
 public:
  /// Port 0: any free one. Returns nothing if another launcher has the port, and throws an Error if
  /// another program has.
  static std::optional<Port> reserve(int number);

  int number() const { return number_; }
  /// Listens at `own_address` if that is a loopback address, else at `endpoint` if that is a
  /// numeric address at which other hosts reach this one, else on all interfaces.
  net::Listener listen(const std::string& own_address, const std::string& endpoint = "") const;

 private:
  Port() = default;

  int number_ = 0;
  FileDescriptor socket_;
  FileDescriptor claim_;
};

}  // namespace allstep::launcher
