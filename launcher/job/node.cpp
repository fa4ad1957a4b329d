#include "launcher/job/node.h"

#include <algorithm>
#include <csignal>
#include <optional>
#include <utility>

#include "common/stack_protocol.h"
#include "launcher/job/link.h"
#include "launcher/job/mpi_workers.h"
#include "launcher/job/workers.h"
#include "launcher/process/supervisor.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

/// How long a launcher that must go at once waits for the reader of its output.
constexpr Duration kHurriedFlush = 500ms;

/// The supervisor's event loop: does what the coordinator says, and tells it what happens.
class Node {
 public:
  Node(const JobSpec& job, ParentPipe& parent_pipe)
      : job_(job), parent_pipe_(parent_pipe), console_(job.logs.columns) {}

  int run() {
    try {
      supervise();
    } catch (const Error& error) {
      finish_ = Finish{exit_code_of(error), error.what()};
      // Below mpirun, the error goes to the launcher above, which prints it once for all ranks.
      if (link_ && job_.layer == Layer::BelowMpirun)
        link_->send(std::exchange(*finish_, {finish_->code}));
    }
    Clock::set_paused(false);
    link_.reset();
    workers_.reset();
    folder_.reset();
    if (!finish_->report.empty()) console_.say(finish_->report);
    flush();
    return finish_->code;
  }

 private:
  void supervise() {
    link_ = make_link(job_);
    // Below mpirun, an error has to wait until there is somebody to tell.
    if (job_.layer != Layer::BelowMpirun) open_log_folder();
    while (!finish_) {
      Clock::set_paused(workers_ && workers_->is_suspended());
      Poller poller;
      parent_pipe_.watch(poller);
      console_.watch(poller);
      link_->watch(poller);
      if (workers_) workers_->watch(poller);
      poller.wait();

      handle_signals();
      if (finish_) return;
      if (workers_) advance_workers(poller);
      for (const Message& message : link_->receive(poller)) handle_message(message);
    }
  }

  void open_log_folder() { folder_.emplace(job_.logs, job_.rendezvous.run_id, console_); }

  void start_workers(const Start& start) {
    if (workers_) throw Error("the coordinator started a generation during another");
    // The coordinator had not yet heard that this node is leaving.
    if (first_signal_ != 0) throw ExitError("stopped before the start", signal_code(first_signal_));
    if (job_.obstacle) throw ExitError(job_.obstacle->report, job_.obstacle->code);
    if (!folder_) open_log_folder();
    if (job_.layer == Layer::AboveMpirun) {
      workers_ = make_mpi_workers(job_, start, console_, open_files_);
    } else {
      workers_ = std::make_unique<Workers>(job_, start, *folder_, console_, open_files_);
    }
    workers_->spawn_all();
  }

  void advance_workers(const Poller& poller) {
    for (const Message& news : workers_->advance(poller)) link_->send(news);
    if (!workers_->done()) return;
    workers_.reset();
    link_->send(Idle{});
  }

  void handle_message(const Message& message) {
    if (const auto* start = std::get_if<Start>(&message)) {
      start_workers(*start);
    } else if (const auto* forward = std::get_if<Forward>(&message)) {
      if (!control_workers(forward->signal) && workers_) workers_->forward(forward->signal);
    } else if (const auto* stop = std::get_if<Stop>(&message)) {
      if (workers_) workers_->stop(*stop);
    } else if (const auto* view = std::get_if<MemberView>(&message)) {
      if (workers_) workers_->publish(*view);
    } else if (const auto* order = std::get_if<Kill>(&message)) {
      if (workers_) workers_->give_up(order->rank, /*is_late=*/first_signal_ == 0);
    } else if (const auto* wanted = std::get_if<StacksWanted>(&message)) {
      if (workers_) workers_->ask_for_stacks(*wanted);
    } else if (const auto* vacancy = std::get_if<Replace>(&message)) {
      if (workers_) workers_->replace(*vacancy);
    } else if (const auto* note = std::get_if<Note>(&message)) {
      console_.say(note->text);
    } else if (const auto* finish = std::get_if<Finish>(&message)) {
      finish_ = *finish;
    }
  }

  /// Returns false for a signal that ends the job.
  bool control_workers(int signal) {
    if (workers_ && signal == SIGTSTP) workers_->suspend();
    if (workers_ && signal == SIGCONT) workers_->resume();
    if (workers_ && signal == SIGWINCH) workers_->follow_window();
    return signal == SIGTSTP || signal == SIGCONT || signal == SIGWINCH;
  }

  void handle_signals() {
    for (const int signal : parent_pipe_.signals()) {
      // A closed terminal brings one SIGHUP from the shell and another from the kernel.
      if (control_workers(signal) || (signal == SIGHUP && first_signal_ != 0)) continue;
      if (signal == kStacksSignal && std::ranges::count(job_.forwarded_signals, signal) == 0) {
        if (link_) link_->send(StacksWanted{});
      } else if (signal == SIGINT && first_signal_ != 0) {
        leave_at_once(signal, "interrupted again; the workers have been killed");
      } else {
        leave(signal);
      }
    }
    if (parent_pipe_.parent_died()) leave_at_once(SIGKILL, "");
  }

  void leave(int signal) {
    // The coordinator decides whether all ranks save and stop, or this node's alone are dropped.
    const bool deferred =
        workers_ && workers_->are_members() && signal == SIGTERM && first_signal_ == 0;
    if (workers_ && !deferred) workers_->forward(signal);
    if (first_signal_ != 0) return;
    first_signal_ = signal;
    flush_deadline_ = std::min(flush_deadline_, Clock::now() + job_.grace + kHurriedFlush);
    if (link_) link_->send(Leaving{signal});
    if (workers_ && job_.layer != Layer::BelowMpirun) {
      console_.say(concat(signal_name(signal), ": the workers have ", in_seconds(job_.grace),
                          " s to stop", signal == SIGINT ? "; Ctrl-C again kills them" : ""));
    }
  }

  void leave_at_once(int signal, const std::string& report) {
    if (!finish_) finish_ = Finish{signal_code(signal), report};
    flush_deadline_ = std::min(flush_deadline_, Clock::now() + kHurriedFlush);
  }

  /// Waits for a slow reader, as any program would, unless a signal has set a deadline.
  void flush() {
    if (first_signal_ != 0)
      flush_deadline_ = std::max(flush_deadline_, Clock::now() + kHurriedFlush);
    while (Clock::now() < flush_deadline_) {
      Poller poller;
      console_.watch(poller);
      if (console_.drained()) return;
      if (!parent_pipe_.parent_died()) parent_pipe_.watch(poller);
      poller.wake_at(flush_deadline_);
      poller.wait();
      const int signal_before = first_signal_;
      handle_signals();
      if (first_signal_ != signal_before) leave_at_once(first_signal_, "");
    }
  }

  const JobSpec& job_;
  ParentPipe& parent_pipe_;
  rlimit open_files_ = raise_open_file_limit();
  Console console_;
  std::unique_ptr<CoordinatorLink> link_;
  std::optional<LogFolder> folder_;
  std::unique_ptr<WorkerSet> workers_;
  int first_signal_ = 0;
  Time flush_deadline_ = kNever;
  std::optional<Finish> finish_;
};

}  // namespace

int run_job(const JobSpec& job) {
  std::vector<int> relayed = job.forwarded_signals;
  relayed.push_back(kStacksSignal);
  return run_in_supervisor(relayed,
                           [&](ParentPipe& parent_pipe) { return Node(job, parent_pipe).run(); });
}

}  // namespace allstep::launcher
