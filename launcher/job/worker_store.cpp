#include "launcher/job/worker_store.h"

#include <algorithm>
#include <system_error>

#include "common/host.h"
#include "launcher/protocol/channel.h"

namespace allstep::launcher {
namespace {

std::vector<std::string> own_addresses_of(const std::string& name) {
  std::vector<std::string> hosts;
  if (name.empty()) return hosts;
  try {
    for (const net::Address& address : net::resolve(name, 0)) {
      // A machine often takes its own name for a loopback address, which its peers do not.
      const bool holds_for_peers = net::is_local(name) || !net::is_local(address.host());
      if (holds_for_peers && net::is_this_machine(address)) hosts.push_back(address.host());
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): only the peers need to know the name.
  }
  return hosts;
}

}  // namespace

WorkerStore::WorkerStore(const Rendezvous& rendezvous, const Start& start)
    : server_(workers_secret(rendezvous.secret, start.nonce), start.world_size,
              /*linger=*/Seconds(0)),
      socket_("@allstep-store-" + random_token()) {
  if (rendezvous.max_nodes > 1) named_ = own_addresses_of(rendezvous.local_addr);
  listen(socket_);
}

void WorkerStore::offer_to_other_node(Start& start, const std::string& reached_at) {
  const bool will_do = named_.empty() || std::ranges::count(named_, reached_at) > 0;
  const std::string& host = will_do ? reached_at : named_.front();
  if (!ports_.contains(host)) ports_.emplace(host, listen(host));
  start.store_port = ports_.at(host);
}

int WorkerStore::listen(const std::string& host) {
  try {
    return server_.listen(host);
  } catch (const std::system_error& error) {
    throw Error("cannot serve the workers' store: " + error.code().message());
  }
}

}  // namespace allstep::launcher
