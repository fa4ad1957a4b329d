#pragma once

#include <poll.h>

#include <functional>
#include <list>
#include <string>
#include <string_view>
#include <utility>

#include "common/file_descriptor.h"
#include "common/seconds.h"
#include "common/socket.h"

// Sockets for the ranks' small talk: finding each other, and comparing their calls. Never for
// tensors.
namespace allstep::detail::net {

/// Lets one thread end another's wait.
class Bell {
 public:
  Bell();
  void ring() const;
  void reset() const;
  pollfd interest() const { return {fd_.get(), POLLIN, 0}; }

 private:
  FileDescriptor fd_;
};

/// A connection that never blocks in sending or receiving.
class Link {
 public:
  Link() = default;
  explicit Link(FileDescriptor socket);

  /// One try at each of the host's addresses. If none answers, or a Unix socket of another user
  /// does, the result is not open().
  static Link connect(const std::string& host, int port, Seconds limit);

  bool open() const { return static_cast<bool>(socket_); }
  void close() { socket_ = FileDescriptor(); }

  void send(std::string_view bytes);
  /// Whether some of what was sent still waits for room.
  bool congested() const { return !outbox_.empty(); }

  /// Waits until there is something to do, then calls pump().
  void wait(Seconds limit, const Bell* bell = nullptr);

  /// Sends what is queued and adds what has come to inbox(). Closes the link if the peer has.
  void pump();

  std::string& inbox() { return inbox_; }
  pollfd interest() const;

 private:
  void flush();

  FileDescriptor socket_;
  std::string inbox_;
  std::string outbox_;
};

/// A listening port and the links that it has accepted. On a Unix socket it turns other users away.
class Server {
 public:
  struct Client {
    Link link;
    int id = -1;  ///< For the owner to set. A client that stays without one is dropped.
    std::chrono::steady_clock::time_point since = std::chrono::steady_clock::now();
  };

  /// An empty `host` is every interface, and port 0 a free one. Throws std::system_error.
  Server(const std::string& host, int port, int expected_clients);

  int port() const { return address_.port(); }
  void stop_listening() { listener_ = FileDescriptor(); }
  std::list<Client>& clients() { return clients_; }

  /// Waits once, and hands over each client that has sent something or has gone.
  void serve(Seconds limit, const Bell& bell, const std::function<void(Client&)>& handle);

 private:
  FileDescriptor listener_;
  Address address_;
  std::list<Client> clients_;
};

}  // namespace allstep::detail::net
