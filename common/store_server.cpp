#include "common/store_server.h"

#include <algorithm>
#include <optional>

#include "common/deadline.h"
#include "common/store_protocol.h"

namespace allstep::detail {

using store_protocol::Presence;
using store_protocol::Query;

StoreServer::StoreServer(const std::string& host, int port, int ranks, Seconds linger)
    : linger_(linger), server_(host, port, ranks), thread_([this] { run(); }) {}

StoreServer::~StoreServer() {
  listening_ = false;
  ending_ = true;
  wakeup_.notify();
}

void StoreServer::stop_listening() {
  listening_ = false;
  wakeup_.notify();
  port_is_free_.get_future().wait();
}

void StoreServer::run() {
  const auto serve = [&] {
    server_.serve(Seconds(0.5), wakeup_, [&](auto& client) { read_requests(client); });
  };
  const auto in_use = [&] {
    return std::ranges::any_of(server_.clients(), [](auto& client) { return client.id >= 0; });
  };
  while (listening_) serve();
  server_.stop_listening();
  port_is_free_.set_value();
  while (in_use() && !ending_) serve();
  for (const Stopwatch ending; in_use() && ending.waited() < linger_;) serve();
}

void StoreServer::read_requests(net::Server::Client& client) {
  std::string& inbox = client.socket.inbox();
  std::size_t unread = inbox.size();
  for (wire::Reader request(inbox); request.more();) {
    const bool valid = answer(request, client);
    if (!request.ok()) break;
    if (!valid) return client.socket.close();
    unread = request.rest().size();
  }
  inbox.erase(0, inbox.size() - unread);
}

bool StoreServer::answer(wire::Reader& request, net::Server::Client& client) {
  const auto query = request.number<Query>();
  if (query == Query::Validate) {
    if (request.number<std::uint32_t>() == store_protocol::kMagic) client.id = 0;
    return client.id >= 0;
  }
  if (client.id < 0) return false;
  if (query == Query::Set) {
    const std::string key = request.text();
    std::string value = request.text();
    if (request.ok()) values_[key] = std::move(value);
    return true;
  }
  if (query != Query::Get && (query != Query::Check || request.number<std::uint64_t>() != 1)) {
    return false;
  }
  const auto found = values_.find(request.text());
  const bool present = found != values_.end();
  if (!request.ok() || (query == Query::Get && !present)) return false;
  client.socket.send(query == Query::Get
                         ? wire::pack(found->second)
                         : wire::pack(present ? Presence::Ready : Presence::NotReady));
  return true;
}

}  // namespace allstep::detail
