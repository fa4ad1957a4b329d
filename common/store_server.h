#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "common/socket.h"
#include "common/wire.h"

namespace allstep::detail {

/// Serves a key-value store from a thread: in the launcher, or in rank 0 where that serves none.
/// It admits only clients that know `secret`.
class StoreServer {
 public:
  /// On destruction the clients get `linger` to finish, since rank 0 may well be done first.
  StoreServer(std::string secret, int ranks, Seconds linger = Seconds(5));
  ~StoreServer();

  /// Listens at one more place, and returns its port. An empty `host` is every interface, and port
  /// 0 a free one. Throws std::system_error.
  int listen(const std::string& host, int port = 0);

  /// Frees the ports for the next group. Clients that are connected are still served.
  void stop_listening();

  /// After stop_listening(): keeps the server in the background until its last client has gone.
  static void serve_until_unused(std::unique_ptr<StoreServer> server);

 private:
  void run();
  void read_requests(net::Server::Client& client);
  /// False if the request is not one to serve. An incomplete one leaves `request` not ok().
  bool answer(wire::Reader& request, net::Socket& client);
  bool answer_stranger(wire::Reader& request, net::Server::Client& client) const;

  std::string secret_;
  Seconds linger_;
  net::Server server_;
  net::Wakeup wakeup_;
  std::mutex mutex_;
  std::vector<net::Listener> new_listeners_;  ///< On their way to the thread.
  std::unordered_map<std::string, std::string> values_;
  std::atomic<bool> listening_ = true;
  std::atomic<bool> ending_ = false;
  std::promise<void> port_is_free_;
  std::jthread thread_;
};

}  // namespace allstep::detail
