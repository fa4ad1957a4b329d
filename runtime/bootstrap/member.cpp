#include "runtime/bootstrap/member.h"

#include <algorithm>
#include <exception>
#include <list>
#include <optional>
#include <utility>

#include "collectives/diagnosis.h"
#include "common/deadline.h"
#include "common/text.h"
#include "common/worker_variables.h"
#include "runtime/bootstrap/launcher_client.h"

namespace allstep::detail {
namespace {

constexpr Seconds kBetweenChecksForSignals{0.1};
/// The status channel drops a request if the launcher is held up.
constexpr Seconds kBetweenRequests{2};
constexpr Seconds kLauncherIsLate{30};
/// For a joiner that cannot know the job's timeout yet.
constexpr Seconds kTimeToReachStore{20};
/// The store takes only requests of a few MiB.
constexpr std::size_t kPublishedPart = std::size_t{4} << 20;

std::string published_key(const std::string& name) { return "published/" + name; }

std::optional<std::string> read_published(RemoteStore& store, const std::string& name) {
  const std::optional<std::string> size = store.try_get(published_key(name));
  if (!size) return std::nullopt;
  std::string bytes;
  while (bytes.size() < std::stoull(*size)) {
    bytes += store.get(concat(published_key(name), '/', bytes.size()), 0);
  }
  return bytes;
}

int whole_milliseconds(Seconds time) {
  return static_cast<int>(std::clamp(time.count() * 1e3, 0.0, 2e9));
}

class JobMember final : public Membership {
 public:
  JobMember(const Environment& environment, Seconds timeout, std::shared_ptr<RemoteStore> store,
            ConnectMembers connect)
      : id_(environment.rank),
        ranks_started_(environment.size),
        has_state_(!environment.joins_later),
        timeout_(timeout),
        store_(std::move(store)),
        connect_(std::move(connect)),
        launcher_(environment.member_socket, id_, timeout) {}

  JobMember(const JobMember&) = delete;
  JobMember& operator=(const JobMember&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
  ~JobMember() override {
    if (std::uncaught_exceptions() == 0) launcher_.send(request(MemberRequest::kDone));
  }

  Connection connect_alone() {
    abort_signal_ = launcher_.watch(0);
    return connect_("alone/", {id_}, abort_signal_);
  }

  int ranks_started() const override { return ranks_started_; }
  bool is_joining() const override { return !has_state_; }

  void caught_up() override {
    if (!std::exchange(has_state_, true)) launcher_.send(request(MemberRequest::kCaughtUp));
  }

  bool joiner_waits() override {
    free_old_connections();
    return launcher_.joiner_waits();
  }

  void extend_timeout(Seconds extra) override {
    MemberRequest extension = request(MemberRequest::kExtend);
    extension.wait_ms = whole_milliseconds(extra);
    launcher_.send(extension);
  }

  void publish(const std::string& name, const std::string& bytes) override {
    for (std::size_t begin = 0; begin < bytes.size(); begin += kPublishedPart) {
      store_->set(concat(published_key(name), '/', begin), bytes.substr(begin, kPublishedPart));
    }
    store_->set(published_key(name), concat(bytes.size()));
  }

  std::optional<std::string> published(const std::string& name) override {
    return read_published(*store_, name);
  }

  [[noreturn]] void turn_away(const std::string& difference) override {
    launcher_.send(request(MemberRequest::kTurnedAway));
    throw Error(
        concat("rank ", id_, " is turned away, since it differs from the job:", difference));
  }

  Regrouped regroup(Connection& connection, const std::exception_ptr& first_failure,
                    const std::function<void()>& check_interrupt) override {
    free_old_connections();
    Regrouped result;
    if (connection.host) result.lost = connection.host->members().ids();
    if (first_failure && connection.host) {
      abort_signal_->raise(first_failure);
      // Nothing may still be writing when the ranks go back to their last step.
      connection.host->drain();
      connection.tensors->drain();
    }
    for (std::exception_ptr failure = first_failure;;) {
      const std::optional<MemberView> view = await_next_view(failure, check_interrupt);
      if (!view && failure) std::rethrow_exception(failure);
      if (!view)
        throw Error(concat("the job has ended while rank ", id_, " waited for the others"));
      try {
        Connection fresh = connect_to(*view);
        fresh.membership = connection.membership;
        std::swap(connection, fresh);
        retire(std::move(fresh));
      } catch (const Error&) {
        failure = std::current_exception();
        abort_signal_->raise(failure);
        continue;
      }
      launcher_.note_connected();
      has_group_ = true;
      result.first_joiner = view->first_joiner;
      result.too_few = view->too_few;
      std::erase_if(result.lost, [&](int id) { return std::ranges::count(view->ids, id) > 0; });
      return result;
    }
  }

 private:
  MemberRequest request(int kind) const {
    return {.rank = id_, .kind = kind, .generation = generation_, .has_state = has_state_};
  }

  MemberRequest request_to_regroup(const std::exception_ptr& failure) const {
    MemberRequest asked = request(has_group_ ? MemberRequest::kRegroup : MemberRequest::kStart);
    asked.wait_ms = whole_milliseconds(timeout_);
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const PeerError& error) {
      asked.culprit = error.rank();
      asked.timed_out = error.cause() == PeerError::Cause::TimedOut;
    } catch (...) {
      asked.culprit = id_;
    }
    return asked;
  }

  /// Nothing if the job is over. The launcher keeps the deadline: only it knows who is late.
  std::optional<MemberView> await_next_view(const std::exception_ptr& failure,
                                            const std::function<void()>& check_interrupt) const {
    const MemberRequest asked = request_to_regroup(failure);
    const auto has_us = [&](const MemberView& view) {
      return view.generation > generation_ && std::ranges::count(view.ids, id_) > 0;
    };
    const auto is_answer = [&](const MemberView& view) { return view.is_last || has_us(view); };
    bool silent = !has_state_;  // A joiner may well wait for hours.
    for (Deadline patience(timeout_ + kLauncherIsLate);;) {
      if (patience.has_passed() && !std::exchange(silent, true))
        warn(concat("rank ", id_, " is still waiting for its launcher to form the next group"));
      launcher_.send(asked);
      for (const Stopwatch stopwatch; stopwatch.waited() < kBetweenRequests;) {
        auto view = launcher_.await(is_answer, kBetweenChecksForSignals);
        if (view) return view->is_last ? std::nullopt : std::move(view);
        if (check_interrupt) check_interrupt();
      }
    }
  }

  Connection connect_to(const MemberView& view) {
    if (abort_signal_) {
      // No PeerError, which would be taken for another dead rank.
      abort_signal_->raise(std::make_exception_ptr(Error(
          "this sub-group was formed before the job's ranks changed; split the group again")));
    }
    generation_ = view.generation;
    abort_signal_ = launcher_.watch(generation_);
    Connection fresh = connect_(concat("generation-", generation_, '/'), view.ids, abort_signal_);
    fresh.generation = generation_;
    if (fresh.tensors == fresh.host) return fresh;
    try {
      // All communicators of a device share a stream, so this also comes after what was aborted.
      const WorkPtr work = fresh.tensors->barrier(Call().as("regroup"));
      fresh.stream_sync->join(*work);
      work->wait();
    } catch (const Error&) {
      retire(std::move(fresh));
      throw;
    }
    return fresh;
  }

  /// Aborting NCCL takes most of a second, and its own thread does it meanwhile.
  void retire(Connection connection) {
    connection.membership.reset();
    if (connection.host) old_connections_.push_back(std::move(connection));
  }

  void free_old_connections() {
    old_connections_.remove_if([](const Connection& old) { return !old.tensors->is_aborting(); });
  }

  int id_;
  int ranks_started_;
  bool has_state_;
  bool has_group_ = !has_state_;
  Seconds timeout_;
  std::shared_ptr<RemoteStore> store_;
  ConnectMembers connect_;
  LauncherClient launcher_;
  int generation_ = 0;
  std::shared_ptr<AbortSignal> abort_signal_;
  std::list<Connection> old_connections_;
};

}  // namespace

Connection connect_as_member(const Environment& environment, Seconds timeout,
                             std::shared_ptr<RemoteStore> store, ConnectMembers connect) {
  const auto member =
      std::make_shared<JobMember>(environment, timeout, std::move(store), std::move(connect));
  Connection connection;
  if (environment.joins_later) {
    connection = member->connect_alone();
  } else {
    member->regroup(connection, {}, {});
  }
  connection.membership = member;
  return connection;
}

std::optional<std::string> published_for_joiner(const std::string& name) {
  if (!environment_variable(kMemberVariable)) return std::nullopt;
  const Environment environment = read_environment(environment_variable);
  if (!environment.joins_later) return std::nullopt;
  return read_published(*meet_at_master(environment, kTimeToReachStore), name);
}

}  // namespace allstep::detail
