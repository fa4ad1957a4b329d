// The link of a node whose coordinator is elsewhere. While there is no connection, it speaks for
// the coordinator: it stops the workers, tries again, and gives up in time.

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "common/address.h"
#include "common/hmac.h"
#include "common/host.h"
#include "launcher/job/link.h"
#include "launcher/protocol/channel.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Duration kHandshakeLimit = 5s;
constexpr Duration kShortestPause = 10ms;
constexpr Duration kLongestPause = 500ms;

class RemoteLink final : public CoordinatorLink {
 public:
  explicit RemoteLink(const JobSpec& job)
      : rendezvous_(job.rendezvous),
        below_mpirun_(job.layer == Layer::BelowMpirun),
        name_(concat(below_mpirun_           ? "the launcher"
                     : rendezvous_.node_rank ? "node 0"
                                             : "the coordinator",
                     " at ", net::name_endpoint(rendezvous_.host, rendezvous_.port))),
        join_(make_join(job)),
        may_rejoin_(!below_mpirun_) {
    begin_search();
  }

  void send(const Message& message) override {
    if (stage_ == Stage::Joined) channel_->send(message);
    if (std::holds_alternative<Idle>(message)) busy_ = false;
    if (const auto* leaving = std::get_if<Leaving>(&message)) leaving_ = leaving->signal;
  }

  void watch(Poller& poller) override {
    if (channel_) channel_->watch(poller);
    if (stage_ == Stage::Joined || busy_) return;
    poller.wake_at(std::min(give_up_at_, reminder_at_));
    if (!channel_) poller.wake_at(retry_at_);
  }

  std::vector<Message> receive(const Poller& poller) override {
    if (channel_) {
      for (const Message& message : channel_->receive(poller)) handle_message(message);
      if (channel_->fault()) disconnect();
    }
    if (stage_ != Stage::Joined && !busy_ && !finished_) search();
    return std::exchange(inbox_, {});
  }

 private:
  enum class Stage { Calling, Introduced, Joined, Lost };

  void begin_search() {
    stage_ = Stage::Calling;
    pause_ = kShortestPause;
    give_up_at_ = Clock::now() + rendezvous_.join_timeout;
    reminder_at_ = Clock::now() + kFirstReminder;
  }

  void search() {
    if (stage_ == Stage::Lost) {
      const std::string report = concat("lost ", name_, ": ", trouble_);
      if (!may_rejoin_ || leaving_ != 0) {
        return finish(leaving_ != 0 ? signal_code(leaving_) : 1, report);
      }
      inbox_.emplace_back(Note{report + "; trying to join again"});
      begin_search();
    }
    const Time now = Clock::now();
    if (leaving_ != 0) return finish(signal_code(leaving_), "stopped waiting for " + name_);
    if (now >= give_up_at_) {
      return finish(1,
                    concat("gave up waiting for nodes after ", in_seconds(rendezvous_.join_timeout),
                           " s; missing: ", name_, " (", trouble_, ')'));
    }
    if (now >= reminder_at_) {
      inbox_.emplace_back(Note{concat("waiting for ", name_, " (", trouble_, ')')});
      reminder_at_ = now + kReminderInterval;
    }
    if (channel_ || now < retry_at_) return;
    // The clock takes a slow name server for a suspension, but that time does count.
    const auto began = std::chrono::steady_clock::now();
    call();
    const auto uncounted = (std::chrono::steady_clock::now() - began) - (Clock::now() - now);
    give_up_at_ -= uncounted;
    reminder_at_ -= uncounted;
  }

  void call() {
    try {
      auto addresses = net::resolve(rendezvous_.host, rendezvous_.port);
      for (const std::string& other : rendezvous_.other_addresses) {
        addresses.push_back(net::resolve(other, rendezvous_.port).front());
      }
      FileDescriptor socket = net::begin_connecting(addresses[calls_++ % addresses.size()]);
      if (!socket) throw Error(std::strerror(errno));
      channel_.emplace(net::Socket(std::move(socket)), kHandshakeLimit);
    } catch (const Error& error) {
      back_off(error.what());
    }
  }

  void back_off(const std::string& trouble) {
    trouble_ = trouble;
    retry_at_ = Clock::now() + pause_;
    pause_ = std::min(pause_ * 2, kLongestPause);
  }

  void disconnect() {
    back_off(*channel_->fault());
    channel_.reset();
    stage_ = stage_ == Stage::Joined ? Stage::Lost : Stage::Calling;
    // The others may be going on without this node, whose workers must then not even save.
    if (busy_)
      inbox_.emplace_back(Stop{.signal = others_go_on_ ? SIGKILL : SIGTERM, .failed = true});
  }

  void handle_message(const Message& message) {
    if (finished_) return;
    if (stage_ == Stage::Joined) return pass_on(message);
    const auto* hello = std::get_if<Hello>(&message);
    const auto* welcome = std::get_if<Welcome>(&message);
    const auto* refusal = std::get_if<Finish>(&message);
    if (stage_ == Stage::Calling && hello != nullptr && hello->protocol == Hello().protocol) {
      send_join(*hello);
    } else if (stage_ == Stage::Introduced && welcome != nullptr) {
      if (!same_digest(welcome->proof, coordinator_proof(rendezvous_.secret, join_))) {
        return finish(kUsageCode, name_ + " does not know this job's ALLSTEP_SECRET");
      }
      channel_->keep_alive(Duration(welcome->heartbeat_ms), Duration(welcome->silence_ms));
      stage_ = Stage::Joined;
    } else if (stage_ == Stage::Introduced && refusal != nullptr) {
      finish(kUsageCode, concat(name_, " turned this node away: ", refusal->report));
    } else {
      channel_->fail("it is not an allstep launcher");
    }
  }

  void send_join(const Hello& hello) {
    if (hello.version != kProtocolVersion) {
      return finish(kUsageCode, concat(name_, " speaks protocol ", hello.version, ", not ",
                                       kProtocolVersion, "; use one allstep version on all nodes"));
    }
    join_.challenge = random_bytes(16);
    join_.proof = node_proof(rendezvous_.secret, hello, join_);
    channel_->send(join_);
    stage_ = Stage::Introduced;
  }

  void pass_on(const Message& message) {
    if (const auto* start = std::get_if<Start>(&message)) {
      busy_ = true;
      others_go_on_ = start->min_ranks > 0;
      may_rejoin_ = !below_mpirun_ && start->restarts < start->max_restarts;
      join_.launch_id = start->launch_id;
      join_.generations = start->generation + 1;
      // If this generation is cut off, that is a restart even for a coordinator that forgot it.
      join_.restarts = start->restarts + 1;
    }
    finished_ = std::holds_alternative<Finish>(message);
    inbox_.push_back(message);
  }

  void finish(int code, const std::string& report) {
    finished_ = true;
    inbox_.emplace_back(Finish{code, report});
  }

  const Rendezvous& rendezvous_;
  bool below_mpirun_;
  std::string name_;
  Join join_;
  std::optional<Channel> channel_;
  Stage stage_ = Stage::Calling;
  std::string trouble_ = "no answer";
  std::size_t calls_ = 0;
  Duration pause_{};
  Time retry_at_;
  Time reminder_at_;
  Time give_up_at_;
  bool busy_ = false;
  bool others_go_on_ = false;
  bool may_rejoin_;
  bool finished_ = false;
  int leaving_ = 0;
  std::vector<Message> inbox_;
};

}  // namespace

std::unique_ptr<CoordinatorLink> make_remote_link(const JobSpec& job) {
  return std::make_unique<RemoteLink>(job);
}

}  // namespace allstep::launcher
