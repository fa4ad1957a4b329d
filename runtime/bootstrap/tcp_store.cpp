#include "runtime/bootstrap/tcp_store.h"

#include <mutex>
#include <numeric>
#include <system_error>

#include "collectives/diagnosis.h"
#include "collectives/store_gather.h"
#include "common/deadline.h"
#include "common/meeting_socket.h"
#include "common/store_client.h"
#include "common/store_server.h"
#include "common/text.h"
#include "common/timeout_report.h"

namespace allstep::detail {
namespace {

constexpr Seconds kLongestPause{0.02};

std::string describe_master(const Environment& environment) {
  if (environment.master_address.starts_with('@')) return environment.master_address;
  return concat(environment.master_address, " port ", environment.master_port);
}

void listen_locally(StoreServer& server, const std::string& stem) {
  const std::string name = net::unguessable_name(stem);
  server.listen(name);
  // The other ranks could not tell the two apart.
  if (net::connect_by_stem(stem, Seconds(1), /*except=*/name).open())
    throw std::system_error(std::make_error_code(std::errc::address_in_use));
}

std::unique_ptr<StoreServer> serve_if_ours(const Environment& environment) {
  if (environment.rank != 0 || environment.launcher_serves_store) return nullptr;
  const std::string& address = environment.master_address;
  try {
    auto server = std::make_unique<StoreServer>(environment.secret, environment.size);
    if (address.starts_with('@')) {
      listen_locally(*server, address);
    } else {
      server->listen(net::listening_host(address), environment.master_port);
    }
    return server;
  } catch (const std::system_error& error) {
    // torch.distributed was started first in this process, and its store does as well as ours.
    if (net::listens_here(environment.master_port)) return nullptr;
    throw Error(concat("rank 0 cannot listen on ", describe_master(environment), ": ",
                       error.code().message(), "; choose another MASTER_PORT"));
  }
}

class TcpStore final : public RemoteStore {
 public:
  TcpStore(const Environment& environment, Seconds timeout)
      : environment_(environment),
        timeout_(timeout),
        activity_(concat("the rendezvous at ", describe_master(environment))),
        job_(concat("/allstep/", environment.job, '/')),
        server_(serve_if_ours(environment)) {
    client_ = std::make_unique<StoreClient>(reach_server(), timeout_,
                                            [this](bool silent) { lose_store(silent); });
    if (!client_->unlock(environment_.secret)) {
      throw Error(concat("rank ", environment_.rank, " was turned away from ", activity_,
                         ": it has another ALLSTEP_SECRET, or belongs to another job"));
    }
    if (!environment_.member_socket.empty()) {
      session_ = "/allstep/members/";
    } else {
      environment_.rank == 0 ? open_session() : join_session();
    }
  }

  ~TcpStore() override {
    client_.reset();
    // Sub-groups of other ranks may still need it, and they may have hours of work left.
    if (server_ && started_) StoreServer::serve_until_unused(std::move(server_));
  }

  void finish_start_up() override { started_ = true; }

  void set_abort_signal(std::shared_ptr<const AbortSignal> abort_signal) override {
    const std::lock_guard lock(mutex_);
    abort_signal_ = std::move(abort_signal);
  }

  std::shared_ptr<const AbortSignal> abort_signal() const override {
    const std::lock_guard lock(mutex_);
    return abort_signal_;
  }

  void set(const std::string& key, const std::string& value) override {
    client_->set(session_ + key, value);
  }

  std::string secret() const override { return environment_.secret; }

  std::string get(const std::string& key, int writer) override {
    return await_key(session_ + key, writer, timeout_);
  }

  std::optional<std::string> try_get(const std::string& key) override {
    return client_->find(session_ + key);
  }

 private:
  net::Socket reach_server() const {
    net::Socket socket;
    const auto connects = [&] {
      const std::string& address = environment_.master_address;
      const Seconds limit = std::min(timeout_, Seconds(5));
      socket = address.starts_with('@') && !environment_.launcher_serves_store
                   ? net::connect_by_stem(address, limit)
                   : net::Socket::connect(address, environment_.master_port, limit);
      return socket.open();
    };
    if (!environment_.launcher_serves_store) {
      await({0}, connects);
      return socket;
    }
    const auto report = [&](Seconds waited) {
      return concat("rank ", environment_.rank, " has waited ", static_cast<int>(waited.count()),
                    " s for its launcher's store at ", describe_master(environment_));
    };
    Deadline(timeout_).await(
        connects, [&](Seconds waited) { warn(report(waited)); },
        [&](Seconds waited) { throw Error("timeout: " + report(waited)); }, kLongestPause);
    return socket;
  }

  // The agent's store keeps the keys of earlier attempts, and no variable numbers the attempts
  // across nodes. So each rank posts a fresh token, and rank 0 answers that token with a fresh
  // prefix. A stale token gets an answer that nobody reads.
  void open_session() {
    session_ = concat(job_, random_token(), '/');
    std::vector<int> missing(environment_.size - 1);
    std::iota(missing.begin(), missing.end(), 1);
    std::vector<std::string> answered(environment_.size);
    const auto has_come = [&](int peer) {
      if (client_->find(concat(session_, "here/", peer))) return true;
      const auto token = client_->find(concat(job_, "token/", peer));
      if (token && *token != std::exchange(answered[peer], *token))
        client_->set(job_ + *token, session_);
      return false;
    };
    try {
      await(missing, [&] {
        std::erase_if(missing, has_come);
        return missing.empty();
      });
    } catch (const PeerError&) {
      std::string absent;
      for (const int peer : missing) wire::append(absent, peer);
      if (client_->is_open()) set("absent", absent);
      throw;
    }
    if (server_) server_->stop_listening();
    set("absent", "");
  }

  void join_session() {
    const Stopwatch stopwatch;
    const std::string token = random_token();
    client_->set(concat(job_, "token/", environment_.rank), token);
    session_ = await_key(job_ + token, 0, timeout_);
    client_->set(concat(session_, "here/", environment_.rank), "yes");
    // Rank 0 started its clock before ours, and it alone knows who is missing.
    const std::string absent = await_key(session_ + "absent", 0, timeout_ + Seconds(5), false);
    std::vector<int> missing;
    for (wire::Reader reader(absent); reader.more();) missing.push_back(reader.number<int>());
    if (!missing.empty())
      throw timeout_error(environment_.rank, missing, stopwatch.waited(), activity_);
  }

  std::string await_key(const std::string& key, int writer, Seconds limit, bool warns = true) {
    std::optional<std::string> value;
    const auto has_come = [&, abort_signal = abort_signal()] {
      if (abort_signal) abort_signal->check();
      return (value = client_->find(key)).has_value();
    };
    await({writer}, has_come, limit, warns);
    return *value;
  }

  void await(const std::vector<int>& late, const std::function<bool()>& is_over,
             std::optional<Seconds> limit = {}, bool warns = true) const {
    Deadline(limit.value_or(timeout_))
        .await(
            is_over,
            [&](Seconds waited) {
              if (warns) warn_late(environment_.rank, late, waited, activity_);
            },
            [&](Seconds waited) {
              throw timeout_error(environment_.rank, late, waited, activity_);
            },
            kLongestPause);
  }

  [[noreturn]] void lose_store(bool silent) const {
    const std::string message = concat("rank ", environment_.rank, ": the store ",
                                       silent ? "does not answer in " : "hung up in ", activity_);
    if (environment_.launcher_serves_store || environment_.rank == 0) throw Error(message);
    throw PeerError(0, message + "; rank 0 serves it, which it need not do under allstep run",
                    silent ? PeerError::Cause::TimedOut : PeerError::Cause::Left);
  }

  Environment environment_;
  Seconds timeout_;
  std::string activity_;
  std::string job_;
  std::string session_;
  std::unique_ptr<StoreServer> server_;
  bool started_ = false;
  std::shared_ptr<const AbortSignal> abort_signal_;
  mutable std::mutex mutex_;  ///< For `abort_signal_`.
  std::unique_ptr<StoreClient> client_;
};

}  // namespace

std::unique_ptr<RemoteStore> meet_at_master(const Environment& environment, Seconds timeout) {
  report_timeout(timeout);
  return std::make_unique<TcpStore>(environment, timeout);
}

}  // namespace allstep::detail
