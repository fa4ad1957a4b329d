#include "launcher/process/supervisor.h"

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
void drop_duplicate(int signal) {
  std::this_thread::sleep_for(10ms);
  const sigset_t set = signal_set({signal});
  const timespec no_wait{};
  sigtimedwait(&set, nullptr, &no_wait);
}

/// Returns the supervisor's wait status.
int relay_signals(const sigset_t& awaited, pid_t supervisor, int parent_pipe) {
  for (int status = 0;;) {
    const int signal = sigwaitinfo(&awaited, nullptr);
    if (signal == SIGCHLD && waitpid(supervisor, &status, WNOHANG) == supervisor) return status;
    if (signal == SIGCHLD || signal < 0) continue;
    if (signal == SIGINT) drop_duplicate(signal);
    write_all(parent_pipe, std::string(1, static_cast<char>(signal)));
    if (signal == SIGTSTP) raise(SIGSTOP);
  }
}

int supervise_and_clean_up(FileDescriptor pipe, const std::function<int(ParentPipe&)>& supervise) {
  setsid();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // Without "allstep" in its name, it survives a `pkill -9 allstep` and can clean up.
  prctl(PR_SET_NAME, "job-keeper");
  ParentPipe parent_pipe(std::move(pipe));
  try {
    const int code = supervise(parent_pipe);
    kill_descendants();
    return code;
  } catch (...) {
    kill_descendants();
    throw;
  }
}

}  // namespace

ParentPipe::ParentPipe(FileDescriptor pipe) : pipe_(std::move(pipe)) {
  const sigset_t set = signal_set({SIGCHLD});
  child_events_ = FileDescriptor(signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!child_events_) throw_errno("watch child processes");
  set_nonblocking(pipe_.get());
}

void ParentPipe::watch(Poller& poller) const {
  poller.watch(pipe_.get());
  poller.watch(child_events_.get());
}

std::vector<int> ParentPipe::signals() {
  read_all(child_events_.get(), sizeof(signalfd_siginfo));
  std::array<char, 64> bytes{};
  const auto count = read(pipe_.get(), bytes.data(), bytes.size());
  if (count == 0) parent_died_ = true;
  return {bytes.begin(), bytes.begin() + std::max<ssize_t>(count, 0)};
}

int run_in_supervisor(const std::vector<int>& relayed,
                      const std::function<int(ParentPipe&)>& supervise) {
  sigset_t awaited = signal_set({SIGCHLD, SIGTSTP, SIGCONT, SIGWINCH});
  for (const int signal : relayed) {
    if (signal == SIGHUP && ignored(signal)) continue;  // Under nohup.
    sigaddset(&awaited, signal);
  }
  // The supervisor leaves these blocked: a scheduler that signals every process is heard only once.
  sigset_t blocked = awaited;
  sigaddset(&blocked, SIGPIPE);
  sigaddset(&blocked, SIGXFSZ);
  sigprocmask(SIG_BLOCK, &blocked, nullptr);
  // Workers would inherit an ignored signal, as SIGINT is in a shell's background jobs.
  for (int signal = 1; signal < SIGRTMIN; ++signal) {
    if (sigismember(&blocked, signal) == 1) std::signal(signal, SIG_DFL);
  }
  // Such as the tee of `exec allstep ... > >(tee log)`.
  const std::vector<ProcessInfo> inherited = list_children();
  prctl(PR_SET_CHILD_SUBREAPER, 1);

  Pipe parent_pipe = make_pipe();
  const pid_t supervisor = fork();
  if (supervisor < 0) throw_errno("start a process");
  if (supervisor == 0) {
    parent_pipe.write = {};
    return supervise_and_clean_up(std::move(parent_pipe.read), supervise);
  }
  parent_pipe.read = {};
  const int status = relay_signals(awaited, supervisor, parent_pipe.write.get());
  if (WIFSIGNALED(status)) {
    kill_descendants(inherited);
    say(concat("the job's keeper process was killed by ", signal_name(WTERMSIG(status))));
  }
  return exit_code(status);
}

}  // namespace allstep::launcher
