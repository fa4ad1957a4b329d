#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/store_server.h"
#include "launcher/job/job_spec.h"

namespace allstep::launcher {

/// The store at which one generation's workers meet. It listens only where it has been offered.
class WorkerStore {
 public:
  /// `start` is any of the generation's, with its nonce.
  WorkerStore(const Rendezvous& rendezvous, const Start& start);

  void offer_to_own_node(Start& start) const { start.store_socket = socket_; }
  /// `reached_at` is the address of this machine that the node's launcher has connected to.
  void offer_to_other_node(Start& start, const std::string& reached_at);

 private:
  int listen(const std::string& host);

  StoreServer server_;
  std::string socket_;
  /// The addresses of this machine that --local-addr, which workers dial if it is given, stands
  /// for.
  std::vector<std::string> named_;
  std::map<std::string, int> ports_;
};

}  // namespace allstep::launcher
