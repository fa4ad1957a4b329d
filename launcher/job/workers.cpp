#include "launcher/job/workers.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iterator>

#include "common/host.h"
#include "common/stack_protocol.h"
#include "common/timeout_report.h"
#include "common/worker_variables.h"
#include "launcher/job/cause.h"
#include "launcher/job/environment.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

/// How long a worker may stay stopped when a restart could get the job going again.
constexpr Duration kFreezeLimit = 5s;
/// Lets what a successful worker leaves behind, such as a `tee`, end by itself.
constexpr Duration kLinger = 250ms;
/// A stop that takes longer is explained to the user.
constexpr Duration kSlowStop = 6s;
/// A process that survives SIGKILL for so long is stuck in the kernel.
constexpr Duration kKillLimit = 60s;
/// A shorter limit for a killed worker that others wait for: it will never run again anyway.
constexpr Duration kGivenUpLimit = 5s;
/// How long a worker's blame of a peer holds: enough to tear down an interpreter. A worker that
/// lives on for longer has caught the error, so its later exit has another cause.
constexpr Duration kBlameLifetime = 15s;

}  // namespace

Workers::Workers(const JobSpec& job, Start start, const LogFolder& folder, Console& console,
                 rlimit open_files)
    : job_(job),
      start_(std::move(start)),
      folder_(folder),
      console_(console),
      host_(host_name()),
      open_files_(open_files),
      stacks_(console) {
  if (start_.min_ranks > 0) views_.emplace();
}

Workers::~Workers() {
  kill_descendants();
  for (Worker& worker : workers_) {
    for (auto& stream : worker.streams) {
      if (stream) stream->close();
    }
  }
  console_.forget_echoes();
}

void Workers::spawn_all() {
  for (const StreamKind kind : {Stdout, Stderr}) {
    if (job_.logs.duplicate_filters[kind].empty()) continue;
    const auto folder = folder_.attempt(start_.generation);
    const auto* name = kind == Stdout ? "filtered_stdout.log" : "filtered_stderr.log";
    if (!folder.empty()) filtered_files_[kind] = std::make_shared<LogFile>(folder / name, console_);
  }
  if (job_.layer == Layer::BelowMpirun) return spawn_one(start_, job_.local_rank);
  for (int local_rank = 0; local_rank < job_.workers; ++local_rank) spawn_one(start_, local_rank);
}

void Workers::replace(const Replace& order) {
  std::erase_if(workers_, [&](Worker& worker) {
    if (worker.alive || worker.local_rank != order.local_rank) return false;
    for (auto& stream : worker.streams) stream->close();
    return true;
  });
  Start start = start_;
  start.first_rank = start.first_role_rank = order.rank - order.local_rank;
  start.world_size = start.role_size = order.rank + 1;
  start.restarts = order.restarts;
  start.joining = true;
  const std::size_t before = workers_.size();
  try {
    if (order.local_rank >= job_.workers) throw Error("this node has no such local rank");
    if (kill_at_ != kNever) throw Error("this node is stopping");
    spawn_one(start, order.local_rank);
    console_.say(concat("rank ", order.rank, " (pid ", workers_.back().pid, " on ", host_,
                        ") starts in the background: replacement ", order.restarts, " of ",
                        start.max_restarts));
  } catch (const Error& error) {
    workers_.resize(before);
    news_.emplace_back(Exit{.rank = order.rank,
                            .host = host_,
                            .code = exit_code_of(error),
                            .stderr_tail = last_lines(error.what())});
  }
}

void Workers::give_up(int rank, bool is_late) {
  const auto worker = std::ranges::find(workers_, rank, &Worker::rank);
  if (worker == workers_.end() || !worker->alive) return;
  // A joiner that is no longer needed is given up too, though nobody waits for it.
  if (is_late && views_ &&
      (views_->latest().generation == 0 || std::ranges::count(views_->latest().ids, rank) > 0)) {
    stacks_.ask_before_kill({rank});
    if (stacks_.is_busy()) return held_orders_.push_back([=, this] { give_up(rank, is_late); });
  }
  worker->given_up_at = Clock::now();
  worker->frozen = worker->stopped_since != kNever;
  kill(-worker->pid, SIGKILL);
}

void Workers::publish(const MemberView& view) {
  if (!views_) return;
  views_->publish(view);
  for (Worker& worker : workers_) {
    if (!worker.alive) continue;
    for (const StreamKind kind : {Stdout, Stderr})
      worker.streams[kind]->show(is_shown(worker, kind));
  }
}

void Workers::spawn_one(const Start& start, int local_rank) {
  const auto folder = folder_.worker(start_.generation, local_rank);
  Worker& worker = workers_.emplace_back();
  worker.rank = start.first_rank + local_rank;
  worker.local_rank = local_rank;
  std::array<FileDescriptor, 2> ends;
  for (const StreamKind kind : {Stdout, Stderr}) {
    worker.streams[kind] = std::make_unique<Stream>(route(worker, kind, folder), console_);
    ends[kind] = worker.streams[kind]->open();
  }
  const std::string error_file = folder.empty() ? folder : folder / "error.json";
  Launch launch{.command = job_.command,
                .environment = worker_environment(job_, start, local_rank, error_file, status_),
                .out = ends[Stdout].get(),
                .err = ends[Stderr].get(),
                .open_files = open_files_};
  launch.environment[kStacksVariable] = stacks_.variable_for(worker.rank);
  if (views_) {
    launch.environment[kMemberVariable] =
        (start.joining ? "joiner" : "founder") + views_->address();
  }
  if (!job_.cpus.empty()) launch.cpus = job_.cpus[local_rank];
  if (!job_.own_program) {
    for (auto& word : launch.command) word = replace_all(word, "${local_rank}", concat(local_rank));
  }
  worker.pid = spawn(launch);
  worker.alive = true;
}

bool Workers::is_shown(const Worker& worker, StreamKind kind) const {
  const LogOptions& logs = job_.logs;
  if (logs.redirects.has(worker.local_rank, kind) && !logs.tee.has(worker.local_rank, kind))
    return false;
  if (logs.shown_ranks.empty()) return true;
  if (!views_ || views_->latest().generation == 0)
    return logs.shown_ranks.contains(worker.local_rank);
  // The filter goes by the present group, so that the console follows rank 0's duties.
  int place = 0;
  for (const int id : views_->latest().ids) {
    if (id == worker.rank) return logs.shown_ranks.contains(place);
    place += static_cast<int>(std::ranges::count(workers_, id, &Worker::rank));
  }
  return false;
}

Stream::Route Workers::route(const Worker& worker, StreamKind kind,
                             const std::filesystem::path& folder) const {
  const int local_rank = worker.local_rank;
  const LogOptions& logs = job_.logs;
  const bool teed = logs.tee.has(local_rank, kind);
  const bool redirected = logs.redirects.has(local_rank, kind);
  Stream::Route route{.kind = kind,
                      .rank = worker.rank,
                      .shown = is_shown(worker, kind),
                      .merge_echoes = logs.merge_errors && kind == Stderr,
                      .prefix = logs.prefix.value_or(teed ? "[${role_name}${local_rank}]:" : ""),
                      .filtered_file = filtered_files_[kind],
                      .filters = logs.duplicate_filters[kind]};
  route.prefix = replace_all(route.prefix, "${rank}", concat(route.rank));
  route.prefix = replace_all(route.prefix, "${local_rank}", concat(local_rank));
  route.prefix = replace_all(route.prefix, "${hostname}", host_);
  route.prefix = replace_all(route.prefix, "${role_name}", job_.role);
  if ((teed || redirected) && !folder.empty()) {
    const auto* name = kind == Stdout ? "stdout.log" : "stderr.log";
    route.file = std::make_unique<LogFile>(folder / name, console_);
  }
  return route;
}

void Workers::watch(Poller& poller) const {
  poller.watch(status_.descriptor());
  if (views_) views_->watch(poller);
  stacks_.watch(poller);
  if (!news_.empty()) poller.wake_at(Time());
  for (const Worker& worker : workers_) {
    for (const auto& stream : worker.streams) stream->watch(poller);
    poller.wake_at(freeze_deadline(worker));
    if (worker.alive && worker.given_up_at != kNever)
      poller.wake_at(worker.given_up_at + kGivenUpLimit);
  }
  poller.wake_at(std::min({signal_at_, explain_at_, give_up_at_}));
  if (give_up_at_ == kNever && !stacks_.is_busy()) poller.wake_at(kill_at_);
  if (views_ && kill_at_ != kNever && !any_alive() && !has_children()) poller.wake_at(Time());
  if (asked_ && !any_alive()) poller.wake_at(next_sweep_);
}

std::vector<Message> Workers::advance(const Poller& poller) {
  if (views_) views_->advance(poller);
  for (Worker& worker : workers_) {
    for (auto& stream : worker.streams) stream->advance(poller);
  }
  if (poller.ready(status_.descriptor())) read_status_reports();
  std::vector<Exit> exits = reap();
  std::ranges::move(stacks_.advance(poller), std::back_inserter(news_));
  for (const auto& order : std::exchange(held_orders_, {})) order();
  enforce_deadlines(exits);
  // With --min-ranks a replacement may follow the last worker, until the coordinator says stop.
  if (!any_alive() && (!views_ || kill_at_ != kNever)) end_leftovers();
  news_.insert(news_.end(), exits.begin(), exits.end());
  return std::exchange(news_, {});
}

void Workers::read_status_reports() {
  for (const auto& [rank, report] : status_.receive()) {
    const auto worker = std::ranges::find(workers_, rank, &Worker::rank);
    if (worker == workers_.end()) continue;
    if (auto request = MemberRequest::in(report); request && views_) {
      request->rank = rank;
      news_.emplace_back(*request);
    }
    if (const auto late = LateRanksReport::in(report)) {
      const int occasion = late->timed_out ? StacksWanted::TimedOut : StacksWanted::Late;
      news_.emplace_back(StacksWanted{occasion, late->ranks});
    }
    if (const auto stall = StallReport::in(report))
      news_.emplace_back(Stall{rank, stall->stalled_ms});
    if (const auto timeout = reported_timeout(report)) {
      reported_timeout_ =
          std::max(reported_timeout_.value_or(0s), std::chrono::ceil<Duration>(*timeout));
    }
    if (report.event == StatusReport::kRecovered) worker->blame.reset();
    if (const auto blame = report.blame();
        blame && (views_ ? blame->rank < kMostNodes * kMostWorkersPerNode
                         : blame->rank < start_.world_size)) {
      worker->blame = blame;
      worker->blamed_at = Clock::now();
    }
  }
}

std::vector<Exit> Workers::reap() {
  std::vector<Exit> exits;
  for (int status = 0;;) {
    const pid_t pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED);
    if (pid <= 0) break;
    const auto worker = std::ranges::find(workers_, pid, &Worker::pid);
    if (worker == workers_.end() || !worker->alive) continue;
    if (WIFCONTINUED(status)) {
      worker->stopped_since = kNever;
    } else if (!WIFSTOPPED(status)) {
      exits.push_back(record_exit(*worker, status));
    } else if (!suspended_) {
      worker->stopped_since = Clock::now();
      console_.say(concat("warning: rank ", worker->rank, " (pid ", pid, " on ", host_,
                          ") has been stopped by ", signal_name(WSTOPSIG(status))));
    }
  }
  // Exits that are reaped together have no known order. A signal is more likely a cause.
  std::ranges::stable_partition(exits, [](const Exit& exit) { return exit.signal != 0; });
  return exits;
}

Exit Workers::record_exit(Worker& worker, int status) {
  worker.alive = false;
  stacks_.forget(worker.rank);
  read_status_reports();
  const bool blames = worker.blame && Clock::now() < worker.blamed_at + kBlameLifetime;
  for (auto& stream : worker.streams) stream->catch_up();
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  // The job goes on, so what a lost worker has started must not: it may be the program itself.
  if (views_ && signal != 0 && kill_at_ == kNever) kill(-worker.pid, SIGKILL);
  return {.rank = worker.rank,
          .host = host_,
          .pid = worker.pid,
          .code = exit_code(status),
          .signal = signal,
          .asked = !worker.signals_sent.empty(),
          .ended_by_launcher = worker.signals_sent.contains(signal),
          .frozen = worker.frozen,
          .stderr_tail = last_lines(worker.streams[Stderr]->tail()),
          .blamed_rank = blames ? worker.blame->rank : -1,
          .blamed_timed_out = blames && worker.blame->reason == BlameReason::TimedOut,
          .given_up = worker.given_up_at != kNever && signal == SIGKILL};
}

void Workers::send(Worker& worker, int signal) {
  if (!worker.alive) return;
  if (signal == SIGKILL && worker.stopped_since != kNever) worker.frozen = true;
  worker.signals_sent.insert(signal);
  kill(-worker.pid, signal);
  // A stopped process would not get the signal, and would sit out the grace period.
  kill(-worker.pid, SIGCONT);
}

void Workers::stop(const Stop& order) {
  resume();
  stacks_.ask_before_kill(alive_among({order.hung_rank}));
  if (stacks_.is_busy() && order.signal != SIGKILL)
    return held_orders_.push_back([=, this] { stop(order); });
  for (Worker& worker : workers_) {
    if (worker.rank == order.hung_rank || (order.failed && worker.stopped_since != kNever)) {
      send(worker, SIGKILL);
    }
  }
  const Time now = Clock::now();
  if (kill_at_ == kNever) explain_at_ = now + kSlowStop;
  kill_at_ = std::min(kill_at_, now + job_.grace);
  if (asked_) return;
  stop_signal_ = order.signal;
  signal_at_ = std::min(signal_at_, now + std::min(Duration(order.patience_ms), job_.grace / 2));
}

void Workers::forward(int signal) {
  resume();
  kill_at_ = std::min(kill_at_, Clock::now() + job_.grace);
  // When a scheduler signals all nodes, another node's signal may have come here first.
  const bool already_sent = asked_ && std::exchange(stop_signal_, 0) == signal;
  if (!already_sent) ask_to_stop(signal);
}

void Workers::ask_to_stop(int signal) {
  asked_ = true;
  signal_at_ = kNever;
  for (Worker& worker : workers_) {
    if (!worker.alive) continue;
    // Many programs save on SIGTERM, and few on SIGHUP, which would just kill the others.
    const auto process = signal == SIGHUP ? inspect(worker.pid) : std::nullopt;
    const int understood = process && !process->catches(SIGHUP) ? SIGTERM : signal;
    asked_groups_[worker.pid] = understood;
    send(worker, understood);
  }
}

void Workers::end_leftovers() {
  done_ = done_ || !has_children();
  if (done_) return;
  if (give_up_at_ != kNever) {
    kill_descendants();
    done_ = true;
  } else if (!asked_) {
    stop({.signal = SIGTERM, .patience_ms = static_cast<int>(kLinger.count())});
  } else if (Clock::now() >= next_sweep_) {
    // Orphans get the grace period too: the program that saves may be the child of a shell script.
    for (const ProcessInfo& orphan : list_children()) {
      int& sent = asked_groups_[orphan.group];
      // A shell's background jobs ignore SIGINT.
      if (sent == SIGTERM || (sent != 0 && !orphan.ignores(sent))) continue;
      sent = SIGTERM;
      kill(-orphan.group, SIGTERM);
      kill(-orphan.group, SIGCONT);
    }
    next_sweep_ = Clock::now() + 50ms;
  }
}

Time Workers::freeze_deadline(const Worker& worker) const {
  if (!worker.alive || worker.stopped_since == kNever || worker.frozen) return kNever;
  // If no restart is left, a frozen worker's peers get to time out and say where they waited.
  const Duration patient = reported_timeout_.value_or(job_.worker_timeout) + 2s;
  const bool can_restart = !views_ && start_.restarts < start_.max_restarts;
  return worker.stopped_since + (can_restart ? std::min(kFreezeLimit, patient) : patient);
}

void Workers::enforce_deadlines(std::vector<Exit>& exits) {
  const Time now = Clock::now();
  for (Worker& worker : workers_) {
    if (now >= freeze_deadline(worker)) send(worker, SIGKILL);
  }
  if (now >= signal_at_) ask_to_stop(stop_signal_);
  if (now >= explain_at_) {
    explain_at_ = kNever;
    const auto left = std::chrono::ceil<std::chrono::seconds>(kill_at_ - now).count();
    if (left > 0)
      console_.say(concat("processes that are slow to stop are killed in ", left, " s"));
  }
  const bool grace_is_over = now >= kill_at_ && give_up_at_ == kNever;
  if (grace_is_over) stacks_.ask_before_kill(alive_among({}));
  if (grace_is_over && !stacks_.is_busy()) {
    give_up_at_ = now + kKillLimit;
    for (Worker& worker : workers_) send(worker, SIGKILL);
  }
  for (Worker& worker : workers_) {
    const bool overdue = now >= give_up_at_ || now - kGivenUpLimit >= worker.given_up_at;
    if (!worker.alive || !overdue) continue;
    console_.say(concat("warning: rank ", worker.rank, " (pid ", worker.pid,
                        ") survives SIGKILL: it is stuck in a driver or a file system"));
    exits.push_back(record_exit(worker, W_EXITCODE(0, SIGKILL)));
  }
}

bool Workers::any_alive() const { return std::ranges::any_of(workers_, &Worker::alive); }

std::vector<int> Workers::alive_among(const std::vector<int>& ranks) const {
  std::vector<int> alive;
  for (const Worker& worker : workers_) {
    if (worker.alive && (ranks.empty() || std::ranges::count(ranks, worker.rank) > 0))
      alive.push_back(worker.rank);
  }
  return alive;
}

void Workers::ask_for_stacks(const StacksWanted& wanted) {
  stacks_.ask(wanted.request, alive_among(wanted.ranks));
}

void Workers::suspend() {
  suspended_ = true;
  for (const Worker& worker : workers_) {
    // The kernel would drop SIGTSTP for a worker, whose group is orphaned.
    if (worker.alive) kill(-worker.pid, SIGSTOP);
  }
}

bool Workers::is_suspended() const {
  if (suspended_) return true;
  const auto runs = [](const Worker& worker) {
    return worker.alive && worker.stopped_since == kNever;
  };
  if (!any_alive() || std::ranges::any_of(workers_, runs)) return false;
  // Nobody waits for anybody if all ranks are stopped. A single one may just be frozen, though.
  const auto stopped = std::ranges::count_if(workers_, &Worker::alive);
  if (stopped > 1 && stopped == start_.world_size) return true;
  // As after `pkill -STOP allstep`, which spares the keeper.
  const auto launcher = inspect(getppid());
  return launcher && launcher->stopped;
}

void Workers::resume() {
  if (!std::exchange(suspended_, false)) return;
  for (const Worker& worker : workers_) {
    if (worker.alive) kill(-worker.pid, SIGCONT);
  }
}

void Workers::follow_window() {
  for (Worker& worker : workers_) {
    for (auto& stream : worker.streams) stream->follow_window();
    if (worker.alive) kill(-worker.pid, SIGWINCH);
  }
}

}  // namespace allstep::launcher
