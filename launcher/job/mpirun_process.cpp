#include "launcher/job/mpirun_process.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

/// How long mpirun gets to end its daemons and remove its files, which takes it a second or two.
constexpr Duration kTimeToTidyUp = 3s;
constexpr std::size_t kMostProbesAtOnce = 16;

}  // namespace

MpirunProcess::MpirunProcess(const JobSpec& job, Environment environment, Console& console,
                             rlimit open_files)
    : job_(job), console_(console) {
  std::array<FileDescriptor, 2> ends;
  for (const StreamKind kind : {Stdout, Stderr}) {
    const bool merge_echoes = job.logs.merge_errors && kind == Stderr;
    streams_[kind] = std::make_unique<Stream>(
        Stream::Route{.kind = kind, .rank = -1, .merge_echoes = merge_echoes}, console);
    ends[kind] = streams_[kind]->open();
  }
  Words command = job.mpirun;
  command.insert(command.end(), job.command.begin(), job.command.end());
  pid_ = spawn({.command = std::move(command),
                .environment = std::move(environment),
                .out = ends[Stdout].get(),
                .err = ends[Stderr].get(),
                .open_files = open_files});
}

MpirunProcess::~MpirunProcess() {
  kill_descendants();
  for (auto& stream : streams_) stream->close();
  console_.forget_echoes();
}

void MpirunProcess::watch(Poller& poller) const {
  for (const auto& stream : streams_) stream->watch(poller);
  if (!ending_) poller.wake_at(kill_at_);
}

void MpirunProcess::advance(const Poller& poller) {
  for (auto& stream : streams_) stream->advance(poller);
  reap();
  start_probes();
  if (ending_ || Clock::now() < kill_at_) return;
  kill(-pid_, SIGKILL);
  ending_ = "has been killed";
}

void MpirunProcess::reap() {
  for (int status = 0;;) {
    const pid_t pid = waitpid(-1, &status, WNOHANG);
    if (pid <= 0) return;
    if (const auto probe = probed_hosts_.extract(pid); probe && status == 0) {
      answered_.insert(probe.mapped());
    } else if (pid == pid_ && !ending_) {
      ending_ = WIFSIGNALED(status) ? "was killed by " + signal_name(WTERMSIG(status))
                                    : concat("exited with code ", exit_code(status));
    }
  }
}

void MpirunProcess::terminate() {
  if (ending_ || kill_at_ != kNever) return;
  kill_at_ = Clock::now() + kTimeToTidyUp;
  stop_probing();
  // All that mpirun would say from now on is that it was interrupted.
  streams_[Stderr]->catch_up();
  streams_[Stderr]->show(false);
  kill(pid_, SIGTERM);
  kill(pid_, SIGCONT);
}

void MpirunProcess::probe_hosts() {
  probing_ = true;
  start_probes();
}

void MpirunProcess::start_probes() {
  while (probing_ && next_to_probe_ < std::ssize(job_.hosts) &&
         probed_hosts_.size() < kMostProbesAtOnce) {
    const FileDescriptor nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
    Launch launch{job_.mpirun, job_.environment, nowhere.get(), nowhere.get()};
    launch.command.insert(launch.command.end(), {"--stdin", "none", "-np", "1", "--host",
                                                 job_.hosts[next_to_probe_].name, "true"});
    probed_hosts_.emplace(spawn(launch), next_to_probe_++);
  }
}

void MpirunProcess::stop_probing() {
  probing_ = false;
  for (const auto& [pid, host] : probed_hosts_) kill(-pid, SIGTERM);
  probed_hosts_.clear();
}

}  // namespace allstep::launcher
