#include "common/store_server.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/deadline.h"
#include "common/host.h"
#include "common/store_protocol.h"
#include "common/text.h"

namespace allstep::detail {

using store_protocol::Presence;
using store_protocol::Query;

StoreServer::StoreServer(std::string secret, int ranks, Seconds linger)
    : secret_(std::move(secret)), linger_(linger), server_(ranks), thread_([this] { run(); }) {}

StoreServer::~StoreServer() {
  listening_ = false;
  ending_ = true;
  wakeup_.notify();
}

int StoreServer::listen(const std::string& host, int port) {
  net::Listener listener(host, port);
  const std::lock_guard lock(mutex_);
  wakeup_.notify();
  return new_listeners_.emplace_back(std::move(listener)).port();
}

void StoreServer::serve_until_unused(std::unique_ptr<StoreServer> server) {
  std::thread([server = std::move(server)] { server->thread_.join(); }).detach();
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
  const auto take_listeners = [&] {
    const std::lock_guard lock(mutex_);
    for (net::Listener& listener : std::exchange(new_listeners_, {}))
      server_.listen(std::move(listener));
  };
  for (; listening_; take_listeners()) serve();
  take_listeners();
  server_.stop_listening();
  port_is_free_.set_value();
  while (in_use() && !ending_) serve();
  for (const Stopwatch ending; in_use() && ending.waited() < linger_;) serve();
}

void StoreServer::read_requests(net::Server::Client& client) {
  std::string& inbox = client.socket.inbox();
  std::size_t unread = inbox.size();
  for (wire::Reader request(inbox); request.more();) {
    const bool valid =
        client.id < 0 ? answer_stranger(request, client) : answer(request, client.socket);
    if (!request.ok()) break;
    if (!valid) return client.socket.close();
    unread = request.rest().size();
  }
  inbox.erase(0, inbox.size() - unread);
}

bool StoreServer::answer_stranger(wire::Reader& request, net::Server::Client& client) const {
  const auto query = request.number<Query>();
  if (query == Query::Validate) return request.number<std::uint32_t>() == store_protocol::kMagic;
  if (query == Query::Check && client.challenge.empty()) {
    if (request.number<std::uint64_t>() != 1) return false;
    request.view();
    if (!request.ok()) return false;
    client.challenge = random_bytes(16);
    client.socket.send(wire::pack(Presence::Locked, client.challenge));
    return true;
  }
  if (query != Query::Unlock || client.challenge.empty()) return false;
  const std::string_view signature = request.view();
  if (!request.ok()) return false;
  if (same_digest(signature, store_protocol::sign(secret_, client.challenge))) client.id = 0;
  client.socket.send(wire::pack(client.id < 0 ? Presence::Locked : Presence::Ready));
  return client.id >= 0;
}

bool StoreServer::answer(wire::Reader& request, net::Socket& client) {
  const auto reply = [&](const auto& field) {
    client.send(wire::pack(field));
    return true;
  };
  const auto query = request.number<Query>();
  if (query == Query::Count) return reply(static_cast<std::int64_t>(values_.size()));
  if (query == Query::Check && request.number<std::uint64_t>() != 1) return false;
  const std::string key = request.text();
  const std::string_view expected = query == Query::CompareSet ? request.view() : "";
  const std::string_view value =
      query == Query::Set || query == Query::CompareSet ? request.view() : "";
  const std::int64_t addend = query == Query::Add ? request.number<std::int64_t>() : 0;
  if (!request.ok()) return false;

  const auto found = values_.find(key);
  const bool present = found != values_.end();
  switch (query) {
    case Query::Set:
      values_[key] = value;
      return true;
    case Query::CompareSet:
      if (present ? found->second == expected : expected.empty())
        return reply(values_[key] = value);
      return reply(present ? std::string_view(found->second) : expected);
    case Query::Get:
      return present && reply(found->second);
    case Query::Add: {
      const auto before = to_number<std::int64_t>(present ? found->second : "0");
      std::int64_t sum = 0;
      if (!before || __builtin_add_overflow(*before, addend, &sum)) return false;
      values_[key] = std::to_string(sum);
      return reply(sum);
    }
    case Query::Check:
      return reply(present ? Presence::Ready : Presence::NotReady);
    case Query::Delete:
      return reply(static_cast<std::int64_t>(values_.erase(key)));
    default:
      return false;
  }
}

}  // namespace allstep::detail
