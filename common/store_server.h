#pragma once

#include <atomic>
#include <future>
#include <thread>
#include <unordered_map>

#include "common/socket.h"
#include "common/wire.h"

namespace allstep::detail {

/// Serves a key-value store from a thread: in the launcher, or in rank 0 where that serves none.
class StoreServer {
 public:
  /// An empty `host` is every interface, and port 0 a free one. On destruction the clients get
  /// `linger` to finish, since rank 0 may well be done first. Throws std::system_error.
  StoreServer(const std::string& host, int port, int ranks, Seconds linger = Seconds(5));
  ~StoreServer();

  int port() const { return server_.port(); }

  /// Frees the port for the next group. Clients that are connected are still served.
  void stop_listening();

  /// After stop_listening(), blocks until the last client has gone.
  void serve_until_unused() { thread_.join(); }

 private:
  void run();
  void read_requests(net::Server::Client& client);
  /// False if the request is not one to serve. An incomplete one leaves `request` not ok().
  bool answer(wire::Reader& request, net::Server::Client& client);

  Seconds linger_;
  net::Server server_;
  net::Wakeup wakeup_;
  std::unordered_map<std::string, std::string> values_;
  std::atomic<bool> listening_ = true;
  std::atomic<bool> ending_ = false;
  std::promise<void> port_is_free_;
  std::jthread thread_;
};

}  // namespace allstep::detail
