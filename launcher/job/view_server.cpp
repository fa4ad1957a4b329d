#include "launcher/job/view_server.h"

#include <system_error>
#include <utility>

#include "common/host.h"
#include "launcher/errors.h"

namespace allstep::launcher {

ViewServer::ViewServer() : address_("@allstep-members-" + random_token()) {
  try {
    listener_ = net::Listener(net::abstract_address(address_.substr(1)));
  } catch (const std::system_error& error) {
    throw Error("cannot listen for the workers: " + error.code().message());
  }
}

void ViewServer::watch(Poller& poller) const {
  poller.watch(listener_.interest());
  for (const net::Socket& socket : workers_) poller.watch(socket.interest());
}

void ViewServer::advance(const Poller& poller) {
  for (net::Socket& socket : workers_) {
    if (poller.ready(socket.interest().fd)) socket.pump();
  }
  std::erase_if(workers_, [](const net::Socket& socket) { return !socket.open(); });
  if (!poller.ready(listener_.interest().fd)) return;
  if (auto socket = listener_.accept())
    workers_.emplace_back(std::move(*socket)).send(latest_.pack());
}

void ViewServer::publish(MemberView view) {
  latest_ = std::move(view);
  const std::string bytes = latest_.pack();
  for (net::Socket& socket : workers_) socket.send(bytes);
}

}  // namespace allstep::launcher
