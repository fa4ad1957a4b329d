#include "launcher/process/keeper.h"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "launcher/process/process.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

sigset_t signal_set(const std::vector<int>& signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

bool ignored(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

/// `timeout` and others signal a process and then its group. That is not a second Ctrl-C.
void swallow_echo(int signal) {
  std::this_thread::sleep_for(10ms);
  const sigset_t set = signal_set({signal});
  const timespec no_wait{};
  sigtimedwait(&set, nullptr, &no_wait);
}

/// Returns the keeper's wait status.
int relay_signals(const sigset_t& awaited, pid_t keeper, int lifeline) {
  for (int status = 0;;) {
    const int signal = sigwaitinfo(&awaited, nullptr);
    if (signal == SIGCHLD && waitpid(keeper, &status, WNOHANG) == keeper) return status;
    if (signal == SIGCHLD || signal < 0) continue;
    if (signal == SIGINT) swallow_echo(signal);
    write_all(lifeline, std::string(1, static_cast<char>(signal)));
    if (signal == SIGTSTP) raise(SIGSTOP);
  }
}

int keep_and_clean_up(FileDescriptor pipe, const std::function<int(Lifeline&)>& keep) {
  setsid();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // Without "allstep" in its name, it survives a `pkill -9 allstep` and can clean up.
  prctl(PR_SET_NAME, "job-keeper");
  Lifeline lifeline(std::move(pipe));
  try {
    const int code = keep(lifeline);
    kill_descendants();
    return code;
  } catch (...) {
    kill_descendants();
    throw;
  }
}

}  // namespace

Lifeline::Lifeline(FileDescriptor pipe) : pipe_(std::move(pipe)) {
  const sigset_t set = signal_set({SIGCHLD});
  child_events_ = FileDescriptor(signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!child_events_) throw_errno("watch child processes");
  set_nonblocking(pipe_.get());
}

void Lifeline::watch(Poller& poller) const {
  poller.watch(pipe_.get());
  poller.watch(child_events_.get());
}

std::vector<int> Lifeline::signals() {
  read_all(child_events_.get(), sizeof(signalfd_siginfo));
  std::array<char, 64> bytes{};
  const auto count = read(pipe_.get(), bytes.data(), bytes.size());
  if (count == 0) cut_ = true;
  return {bytes.begin(), bytes.begin() + std::max<ssize_t>(count, 0)};
}

int run_in_keeper(const std::vector<int>& relayed, const std::function<int(Lifeline&)>& keep) {
  sigset_t awaited = signal_set({SIGCHLD, SIGTSTP, SIGCONT, SIGWINCH});
  for (const int signal : relayed) {
    if (signal == SIGHUP && ignored(signal)) continue;  // Under nohup.
    sigaddset(&awaited, signal);
  }
  // The keeper leaves these blocked: a scheduler that signals every process is heard only once.
  sigset_t blocked = awaited;
  sigaddset(&blocked, SIGPIPE);
  sigaddset(&blocked, SIGXFSZ);
  sigprocmask(SIG_BLOCK, &blocked, nullptr);
  // Workers would inherit an ignored signal, as SIGINT is in a shell's background jobs.
  for (int signal = 1; signal < SIGRTMIN; ++signal) {
    if (sigismember(&blocked, signal) == 1) std::signal(signal, SIG_DFL);
  }
  // Such as the tee of `exec allstep ... > >(tee log)`.
  const std::vector<Child> inherited = list_children();
  prctl(PR_SET_CHILD_SUBREAPER, 1);

  Pipe lifeline = make_pipe();
  const pid_t keeper = fork();
  if (keeper < 0) throw_errno("start a process");
  if (keeper == 0) {
    lifeline.write = {};
    return keep_and_clean_up(std::move(lifeline.read), keep);
  }
  lifeline.read = {};
  const int status = relay_signals(awaited, keeper, lifeline.write.get());
  if (WIFSIGNALED(status)) {
    kill_descendants(inherited);
    say(concat("the job's keeper process was killed by ", signal_name(WTERMSIG(status))));
  }
  return exit_code(status);
}

}  // namespace allstep::launcher
