#include "common/store_client.h"

#include "common/deadline.h"
#include "common/store_protocol.h"

namespace allstep::detail {
namespace {

using store_protocol::Presence;
using store_protocol::Query;

std::string check_request(const std::string& key) {
  return wire::pack(Query::Check, std::uint64_t{1}, key);
}

}  // namespace

StoreClient::StoreClient(net::Socket socket, Seconds timeout, OnLoss on_loss)
    : timeout_(timeout), on_loss_(std::move(on_loss)), socket_(std::move(socket)) {}

template <typename Answer>
Answer StoreClient::ask(const std::string& request, Answer (wire::Reader::*read)()) {
  const std::lock_guard lock(mutex_);
  socket_.send(request);
  for (Deadline deadline(timeout_);; socket_.wait(Seconds(0.1))) {
    std::string& inbox = socket_.inbox();
    wire::Reader reader(inbox);
    Answer answer = (reader.*read)();
    if (reader.ok()) {
      inbox.erase(0, inbox.size() - reader.rest().size());
      return answer;
    }
    if (!socket_.open() || deadline.has_passed()) {
      const bool silent = socket_.open();
      socket_.close();
      on_loss_(silent);
    }
  }
}

bool StoreClient::unlock(const std::string& secret) {
  const std::lock_guard lock(mutex_);
  const std::string greeting = wire::pack(Query::Validate, store_protocol::kMagic);
  if (ask(greeting + check_request("/allstep"), &wire::Reader::number<Presence>) !=
      Presence::Locked)
    return true;
  const std::string signature = store_protocol::sign(secret, ask("", &wire::Reader::text));
  return ask(wire::pack(Query::Unlock, signature), &wire::Reader::number<Presence>) ==
         Presence::Ready;
}

bool StoreClient::is_open() const {
  const std::lock_guard lock(mutex_);
  return socket_.open();
}

void StoreClient::set(const std::string& key, const std::string& value) {
  ask(wire::pack(Query::Set, key, value) + check_request(key), &wire::Reader::number<Presence>);
}

bool StoreClient::has(const std::string& key) {
  return ask(check_request(key), &wire::Reader::number<Presence>) == Presence::Ready;
}

std::optional<std::string> StoreClient::find(const std::string& key) {
  const std::lock_guard lock(mutex_);
  if (!has(key)) return std::nullopt;
  return ask(wire::pack(Query::Get, key), &wire::Reader::text);
}

std::string StoreClient::compare_set(const std::string& key, const std::string& expected,
                                     const std::string& value) {
  return ask(wire::pack(Query::CompareSet, key, expected, value), &wire::Reader::text);
}

std::int64_t StoreClient::add(const std::string& key, std::int64_t addend) {
  return ask(wire::pack(Query::Add, key, addend), &wire::Reader::number<std::int64_t>);
}

bool StoreClient::erase(const std::string& key) {
  return ask(wire::pack(Query::Delete, key), &wire::Reader::number<std::int64_t>) == 1;
}

std::int64_t StoreClient::size() {
  return ask(wire::pack(Query::Count), &wire::Reader::number<std::int64_t>);
}

}  // namespace allstep::detail
