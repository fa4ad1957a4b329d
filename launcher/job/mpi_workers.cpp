#include "launcher/job/mpi_workers.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "common/address.h"
#include "common/host.h"
#include "launcher/job/cause.h"
#include "launcher/job/mpirun_process.h"
#include "launcher/protocol/join_listener.h"
#include "launcher/protocol/port.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

/// How long mpirun gets, after the last rank has ended, to pass on the output and end.
constexpr Duration kTimeToDrain = 15s;
/// A shorter limit for an mpirun that is not going to end, because it waits for a lost host.
constexpr Duration kTimeToDrainWithoutHost = 2s;
/// The pause between tries to reach a host that has been lost, and may be rebooting.
constexpr Duration kFirstRetryPause = 1s;
constexpr Duration kLongestRetryPause = 20s;

class MpiWorkers final : public WorkerSet {
 public:
  MpiWorkers(const JobSpec& job, Start start, Console& console, rlimit open_files)
      : job_(job), start_(std::move(start)), console_(console), open_files_(open_files) {
    if (start_.master_addr.empty()) start_.master_addr = job.rendezvous.host;
    const Duration quiet = std::min(kFirstReminder, job.rendezvous.join_timeout / 4);
    const Time now = Clock::now();
    if (job.hosts.size() > 1) probe_at_ = now + quiet;
    reminder_at_ = now + 2 * quiet;
    give_up_at_ = now + job.rendezvous.join_timeout;
  }

  /// Sends Finish, on which each rank's launcher kills its worker without a grace period.
  ~MpiWorkers() override {  // NOLINT(bugprone-exception-escape): Finish always holds a value.
    tell_ranks(Finish{});
  }

  void spawn_all() override {
    ranks_.clear();
    for (int host = 0; host < std::ssize(job_.hosts); ++host) {
      const int first = static_cast<int>(ranks_.size());
      for (int count = 0; count < job_.hosts[host].workers; ++count)
        ranks_.emplace_back(host, first);
    }
    const std::string secret = random_token();
    const Port port = Port::reserve(0).value();
    listener_.emplace(secret).listen_on(port.listen(job_.rendezvous.local_addr));
    Environment environment = job_.environment;
    environment[kMpiLauncherVariable] =
        concat(secret, ' ', port.number(), ' ', to_hex(host_identity()), ' ',
               join(net::interface_addresses(), " "));
    mpirun_.emplace(job_, std::move(environment), console_, open_files_);
    phase_ = Phase::Gathering;
    next_step_at_ = kNever;
  }

  void watch(Poller& poller) const override {
    if (mpirun_) mpirun_->watch(poller);
    if (listener_) listener_->watch(poller);
    for (const Rank& rank : ranks_) {
      if (rank.channel) rank.channel->watch(poller);
    }
    poller.wake_at(next_step_at_);
    if (phase_ == Phase::Gathering)
      poller.wake_at(std::min({probe_at_, reminder_at_, give_up_at_}));
  }

  std::vector<Message> advance(const Poller& poller) override {
    if (mpirun_) mpirun_->advance(poller);
    if (listener_) admit_ranks(poller);
    for (int number = 0; number < std::ssize(ranks_); ++number) read_rank(number, poller);
    if (phase_ == Phase::Gathering) gather();
    if (phase_ == Phase::Running) supervise();
    if (phase_ == Phase::Ending) wait_for_mpirun();
    if (phase_ == Phase::Pausing && Clock::now() >= next_step_at_) spawn_all();
    if (done() && failure_) throw ExitError(failure_->report, failure_->code);
    return std::exchange(news_, {});
  }

  bool done() const override { return phase_ == Phase::Done; }

  void stop(const Stop& order) override { pass_on(order, order.signal); }

  void forward(int signal) override {
    interrupted_ = true;
    pass_on(Forward{signal}, signal);
  }

  void suspend() override {
    suspended_ = true;
    tell_ranks(Forward{SIGTSTP});
  }

  void resume() override {
    if (std::exchange(suspended_, false)) tell_ranks(Forward{SIGCONT});
  }

  bool is_suspended() const override { return suspended_; }

  void ask_for_stacks(const StacksWanted& wanted) override { tell_ranks(wanted); }

 private:
  enum class Phase {
    /// No worker starts until the launchers of all ranks have called.
    Gathering,
    Running,
    /// Only mpirun is left.
    Ending,
    /// Before another try at Gathering.
    Pausing,
    Done,
  };

  struct Rank {
    Rank(int host, int first_of_host) : host(host), first_of_host(first_of_host) {}

    int host;
    int first_of_host;
    /// Set from when the rank's launcher connects until it has ended or is lost.
    std::optional<Channel> channel;
    bool has_called = false;
    std::optional<int> exit_code;
  };

  void tell_ranks(const Message& message) {
    for (Rank& rank : ranks_) {
      if (rank.channel) rank.channel->send(message);
    }
  }

  void pass_on(const Message& order, int signal) {
    resume();
    stopping_ = true;
    if (started_) return tell_ranks(order);
    abandon_start({signal_code(signal), concat(signal_name(signal), " came before the start")});
  }

  void admit_ranks(const Poller& poller) {
    const Rendezvous& rendezvous = job_.rendezvous;
    for (auto& caller : listener_->receive(poller)) {
      const int number = caller.join.mpi_rank;
      if (!caller.knows_secret || number < 0 || number >= std::ssize(ranks_)) continue;
      ranks_[number].channel = listener_->welcome(caller, rendezvous.heartbeat, rendezvous.silence);
      ranks_[number].has_called = true;
    }
  }

  void read_rank(int number, const Poller& poller) {
    Rank& rank = ranks_[number];
    if (!rank.channel) return;
    const std::string& host = job_.hosts[rank.host].name;
    for (Message& message : rank.channel->receive(poller)) {
      if (auto* exit = std::get_if<Exit>(&message)) {
        // The rank's launcher may have passed on a signal that the job has not had.
        if (!stopping_) exit->asked = exit->ended_by_launcher = false;
        rank.exit_code = exit->code;
        news_.push_back(std::move(message));
      } else if (std::holds_alternative<StacksWanted>(message) ||
                 std::holds_alternative<Stack>(message) || std::holds_alternative<Stall>(message)) {
        news_.push_back(std::move(message));
      } else if (std::holds_alternative<Idle>(message)) {
        rank.channel->send(Finish{rank.exit_code.value_or(kFailedCode)});
      } else if (const auto* error = std::get_if<Finish>(&message)) {
        rank.exit_code = error->code;
        if (!failure_) failure_ = Finish{error->code, concat(host, ": ", error->report)};
        stop({.signal = SIGTERM, .failed = true});
      } else if (const auto* leaving = std::get_if<Leaving>(&message)) {
        if (stopping_ || std::exchange(stray_signal_told_, true)) continue;
        console_.say(concat("the launcher of rank ", number, " on ", host, " got ",
                            signal_name(leaving->signal)));
      }
    }
    if (!rank.channel->fault()) return;
    const std::string report =
        concat("lost ", host, " (rank ", number, "): ", *rank.channel->fault());
    rank.channel.reset();
    if (!rank.exit_code) note_lost_node(report);
  }

  void note_lost_node(const std::string& report) {
    if (phase_ == Phase::Gathering) return fail_start(report);
    if (phase_ == Phase::Running && !std::exchange(has_lost_host_, true))
      news_.emplace_back(Unreachable{report});
  }

  void gather() {
    const Time now = Clock::now();
    if (mpirun_->ending()) {
      fail_start(concat("mpirun ", *mpirun_->ending(), " before it had started the ranks on ",
                        abridge(missing_hosts()), "; each host needs ssh without a password, and ",
                        "Open MPI and allstep at the same paths as here"));
    } else if (std::ranges::all_of(ranks_, &Rank::has_called)) {
      if (!suspended_) start_ranks();
    } else if (now >= give_up_at_) {
      fail_start(concat("gave up waiting for hosts after ",
                        in_seconds(job_.rendezvous.join_timeout), " s (--rdzv-conf join_timeout); ",
                        describe_missing()));
    } else if (now >= probe_at_) {
      probe_at_ = kNever;
      mpirun_->probe_hosts();
    } else if (now >= reminder_at_) {
      reminder_at_ = now + kReminderInterval;
      console_.say("waiting for hosts; " + describe_missing());
    }
  }

  Words missing_hosts(bool only_unreachable = false) const {
    Words names;
    for (const Rank& rank : ranks_) {
      const std::string& name = job_.hosts[rank.host].name;
      if (rank.has_called || (only_unreachable && mpirun_->has_answered(rank.host))) continue;
      if (names.empty() || names.back() != name) names.push_back(name);
    }
    return names;
  }

  std::string describe_missing() const {
    const Words unreachable = missing_hosts(/*only_unreachable=*/true);
    return "no answer from " + abridge(unreachable.empty() ? missing_hosts() : unreachable);
  }

  void start_ranks() {
    listener_.reset();
    mpirun_->stop_probing();
    Start start = start_;
    start.nodes = static_cast<int>(job_.hosts.size());
    for (Rank& rank : ranks_) {
      start.node_rank = rank.host;
      start.first_rank = start.first_role_rank = rank.first_of_host;
      rank.channel->send(start);
    }
    started_ = true;
    phase_ = Phase::Running;
  }

  /// Hosts that have served before are waited for. At the first start, one is more likely misspelt.
  void fail_start(const std::string& report) {
    const Time now = Clock::now();
    if (start_.generation == 0 || now + retry_pause_ >= give_up_at_) {
      return abandon_start({kFailedCode, report});
    }
    console_.say(report + "; trying again");
    probe_at_ = std::min(probe_at_, now + retry_pause_ + kFirstReminder);
    end_mpirun(0s);
  }

  void abandon_start(const Finish& failure) {
    if (!failure_) failure_ = failure;
    end_mpirun(0s);
  }

  void supervise() {
    const auto is_running = [](const Rank& rank) { return rank.channel && !rank.exit_code; };
    if (std::ranges::none_of(ranks_, [](const Rank& rank) { return rank.channel.has_value(); })) {
      end_mpirun(has_lost_host_ ? kTimeToDrainWithoutHost : kTimeToDrain);
    } else if (mpirun_->ending() && std::ranges::any_of(ranks_, is_running)) {
      note_lost_node("mpirun " + *mpirun_->ending());
    }
  }

  void end_mpirun(Duration time_to_drain) {
    listener_.reset();
    tell_ranks(Finish{});
    phase_ = Phase::Ending;
    time_to_drain_ = time_to_drain;
    next_step_at_ = Clock::now() + time_to_drain;
  }

  void wait_for_mpirun() {
    const Time now = Clock::now();
    if (mpirun_ && !mpirun_->ending()) {
      // A slow reader holds up mpirun, as it would any program.
      const bool held_up = console_.outlet(Stdout).full() || console_.outlet(Stderr).full();
      if (held_up && started_ && !interrupted_) next_step_at_ = now + time_to_drain_;
      if (now < next_step_at_) return;
      next_step_at_ = kNever;
      return mpirun_->terminate();
    }
    mpirun_.reset();
    ranks_.clear();
    phase_ = started_ || failure_ ? Phase::Done : Phase::Pausing;
    next_step_at_ = now + retry_pause_;
    retry_pause_ = std::min(2 * retry_pause_, kLongestRetryPause);
  }

  const JobSpec& job_;
  Start start_;
  Console& console_;
  rlimit open_files_;
  std::optional<MpirunProcess> mpirun_;
  std::optional<JoinListener> listener_;
  std::vector<Rank> ranks_;
  std::vector<Message> news_;
  /// Ends the job without a restart: it has not come to a start on all hosts.
  std::optional<Finish> failure_;

  Phase phase_ = Phase::Gathering;
  Time probe_at_ = kNever;
  Time reminder_at_;
  Time give_up_at_;
  /// When Ending or Pausing has lasted long enough.
  Time next_step_at_ = kNever;
  Duration time_to_drain_{};
  Duration retry_pause_ = kFirstRetryPause;
  bool started_ = false;
  bool stopping_ = false;
  bool interrupted_ = false;
  bool suspended_ = false;
  bool has_lost_host_ = false;
  bool stray_signal_told_ = false;
};

}  // namespace

std::unique_ptr<WorkerSet> make_mpi_workers(const JobSpec& job, const Start& start,
                                            Console& console, rlimit open_files) {
  return std::make_unique<MpiWorkers>(job, start, console, open_files);
}

}  // namespace allstep::launcher
