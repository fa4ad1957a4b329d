#pragma once

#include <poll.h>

#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/address.h"
#include "common/file_descriptor.h"
#include "common/seconds.h"

// The connections between allstep's processes: launchers, the store, monitors and the TCP
// transport.
namespace allstep::detail::net {

/// poll(), which waits for at most `limit`.
void wait_for(std::span<pollfd> interests, Seconds limit);

/// Lets one thread end another's wait.
class Wakeup {
 public:
  Wakeup();
  void notify() const;
  void reset() const;
  pollfd interest() const { return {fd_.get(), POLLIN, 0}; }

 private:
  FileDescriptor fd_;
};

/// A connection that never blocks in sending or receiving.
class Socket {
 public:
  Socket() = default;
  explicit Socket(FileDescriptor socket);

  /// One try at each of the host's addresses. If none answers, or a Unix socket of another user
  /// does, the result is not open().
  static Socket connect(const std::string& host, int port, Seconds limit);

  bool open() const { return static_cast<bool>(descriptor_); }
  void close() { descriptor_ = FileDescriptor(); }
  /// The errno of the read that closed the connection. 0 if the peer closed it in good order.
  int error() const { return error_; }

  void send(std::string_view bytes);
  /// Whether some of what was sent still waits for room.
  bool congested() const { return !outbox_.empty(); }
  std::size_t unsent_bytes() const { return outbox_.size(); }

  /// Waits until there is something to do, then calls pump().
  void wait(Seconds limit, const Wakeup* wakeup = nullptr);

  /// Sends what is queued, and adds what has come to inbox(), in at most `reads` pieces of 16 KiB:
  /// a fast sender must not fill the inbox before its owner has had a look. Closes the socket if
  /// the peer has.
  void pump(int reads = 64);

  std::string& inbox() { return inbox_; }
  pollfd interest() const;

 private:
  void flush();

  FileDescriptor descriptor_;
  std::string inbox_;
  std::string outbox_;
  int error_ = 0;
};

/// A listening socket, or none. On a Unix socket it turns other users away.
class Listener {
 public:
  Listener() = default;
  /// Throws std::system_error.
  explicit Listener(const Address& address);
  /// An empty `host` is every interface, and port 0 a free one. Throws std::system_error.
  Listener(const std::string& host, int port);

  explicit operator bool() const { return static_cast<bool>(descriptor_); }
  /// Has no descriptor for a moment after the process has run out of them, lest its owner spin.
  pollfd interest() const;
  /// The next connection, if one is waiting.
  std::optional<Socket> accept(Address* peer = nullptr);
  int port() const { return address_.port(); }

 private:
  FileDescriptor descriptor_;
  Address address_;
  std::chrono::steady_clock::time_point resumes_at_;
};

/// Listeners and the connections that they have accepted, with a wait of their own. Strangers, who
/// are the clients without an id, get little time, memory and few descriptors.
class Server {
 public:
  struct Client {
    Socket socket;
    int id = -1;            ///< For the owner to set. A client that stays without one is dropped.
    std::string challenge;  ///< For the owner: what it has asked a stranger to sign.
    std::chrono::steady_clock::time_point since = std::chrono::steady_clock::now();
  };

  explicit Server(int expected_clients);

  /// Returns the listener's port.
  int listen(Listener listener);
  void stop_listening() { listeners_.clear(); }
  std::list<Client>& clients() { return clients_; }

  /// Waits once, and hands over each client that has sent something or has gone.
  void serve(Seconds limit, const Wakeup& wakeup, const std::function<void(Client&)>& handle);

 private:
  void accept_some(Listener& listener);

  int most_strangers_;
  std::vector<Listener> listeners_;
  std::list<Client> clients_;
};

}  // namespace allstep::detail::net
