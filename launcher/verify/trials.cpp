#include "launcher/verify/trials.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "common/host.h"
#include "launcher/job/node.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

constexpr const char* kOutputFile = "output";
constexpr const char* kLogsFolder = "logs";

/// The end of a run's output, indented.
std::string last_lines(const Path& path) {
  constexpr std::int64_t kMostBytes = 1 << 14;
  constexpr std::ptrdiff_t kMostLines = 30;
  const File file = File::open(path);
  Words lines =
      split(file.read(std::max<std::int64_t>(file.size() - kMostBytes, 0), kMostBytes), "\n");
  lines.erase(lines.begin(), lines.end() - std::min(std::ssize(lines), kMostLines));
  std::string text;
  for (const std::string& line : lines) text += concat("  | ", line, '\n');
  return text;
}

bool is_under_nohup(int signal) {
  const std::optional<ProcessInfo> self = inspect(getpid());
  return signal == SIGHUP && self && self->ignores(SIGHUP);
}

/// The launcher's own logs were written inside the sandbox's open folder.
void hand_over_logs(const Path& from, const Path& to) {
  if (!std::filesystem::exists(from)) return;
  std::filesystem::create_directories(to);
  std::filesystem::copy(from, to, std::filesystem::copy_options::recursive);
}

}  // namespace

Trials::Folder::Folder(const std::vector<int>& signals) {
  std::signal(SIGCHLD, SIG_DFL);
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGCHLD);
  for (const int signal : signals) {
    if (!is_under_nohup(signal)) sigaddset(&awaited, signal);
  }
  sigprocmask(SIG_BLOCK, &awaited, &mask_before);
  std::string name =
      std::filesystem::canonical(std::filesystem::temp_directory_path()) / "allstep-verify-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw_errno("make " + name);
  path = name;
}

Trials::Folder::~Folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
  sigprocmask(SIG_SETMASK, &mask_before, nullptr);
}

Trials::Trials(JobSpec job, Options options)
    : job_(std::move(job)),
      options_(std::move(options)),
      folder_(job_.forwarded_signals),
      sandbox_(folder_.path) {
  if (sandbox_.way() != Sandbox::Way::Overlay && !options_.hidden.empty()) {
    throw UsageError("--hide needs mount namespaces, which this machine forbids");
  }
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // The trainer writes nowhere but in output.dir.
  if (sandbox_.way() == Sandbox::Way::None && !options_.is_trainer) {
    throw UsageError(
        "cannot keep the program from writing to your files: verify needs a kernel that allows "
        "mount namespaces, or has Landlock (Linux 6.2)");
  }
}

JobSpec Trials::job_for(const Trial& trial) const {
  JobSpec job = job_;
  job.workers = trial.size();
  job.cpus.resize(std::min<std::size_t>(job.cpus.size(), job.workers));
  job.environment[kTrialVariable] = trial.to_text();
  job.rendezvous.run_id = trial.own_folder().filename();
  job.logs.folder = trial.own_folder() / kLogsFolder;
  if (sandbox_.way() == Sandbox::Way::ReadOnly) job.environment["TMPDIR"] = trial.own_folder();
  if (options_.is_trainer) {
    const Path output = trial.own_folder() / "job";
    job.command.insert(job.command.end(), {"--set", concat("output.dir=", output)});
    // A trial's figures do not belong in the user's tracker.
    job.command.insert(job.command.end(), {"--set", "output.callback="});
  }
  return job;
}

void Trials::become_launcher(const Trial& trial) const {
  int code = kFailedCode;
  try {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const File output = File::append(trial.own_folder() / kOutputFile);
    if (!job_.logs.tee.any()) {
      dup2(output.descriptor(), STDOUT_FILENO);
      dup2(output.descriptor(), STDERR_FILENO);
    }
    sandbox_.enter(options_.hidden);
    code = run_job(job_for(trial));
  } catch (const std::exception& error) {
    say(error.what());
  }
  _exit(code);
}

int Trials::wait_for(pid_t launcher, const Trial& trial) const {
  // Ranks that wait for each other report that by themselves, after the job's timeout.
  const timespec patience{
      .tv_sec = std::chrono::ceil<std::chrono::seconds>(2 * job_.worker_timeout).count()};
  int ending_signal = 0;
  int steps = 0;
  int status = 0;
  while (waitpid(launcher, &status, WNOHANG) != launcher) {
    const int signal = sigtimedwait(&folder_.awaited, nullptr, &patience);
    if (signal < 0 && errno == EAGAIN) {
      if (const int now = TrialResult{trial.reported()}.steps(); std::exchange(steps, now) < now) {
        continue;
      }
      trial.report({{Observation::Kind::Obstacle, 0,
                     concat("no step of a Replica has ended in ", patience.tv_sec,
                            " s, which is twice the job's timeout")}});
      kill(launcher, SIGKILL);
    } else if (signal > 0 && signal != SIGCHLD) {
      ending_signal = signal;
      kill(launcher, SIGKILL);  // The workers have nothing to save.
    }
  }
  kill_descendants(inherited_);
  if (ending_signal != 0) {
    throw ExitError(concat("verify was stopped by ", signal_name(ending_signal)),
                    signal_code(ending_signal));
  }
  return exit_code(status);
}

TrialResult Trials::run(Trial::Role role) const {
  const Trial trial{folder_.path, role, job_.workers, options_.steps};
  say(role == Trial::Role::Reference ? concat("running ", options_.steps, " steps on 1 rank")
      : role == Trial::Role::Control
          ? "running them on 1 rank again, to measure rounding"
          : concat("running them on ", job_.workers, " ranks",
                   role == Trial::Role::Even ? " again, with even shares" : ""));
  std::filesystem::create_directory(trial.own_folder());
  const pid_t launcher = fork();
  if (launcher < 0) throw_errno("start a process");
  if (launcher == 0) become_launcher(trial);
  const int code = wait_for(launcher, trial);
  if (!job_.logs.folder.empty()) hand_over_logs(trial.own_folder() / kLogsFolder, job_.logs.folder);

  TrialResult result{.seen = trial.reported(),
                     .last_output = last_lines(trial.own_folder() / kOutputFile)};
  result.has_failed = code != 0 && result.find(Observation::Kind::Stop) == nullptr;
  if (result.has_failed && sandbox_.way() == Sandbox::Way::ReadOnly) {
    result.last_output +=
        "This machine forbids mount namespaces, so under verify a program can write only to "
        "$TMPDIR and through allstep's Checkpoints.\n";
  }
  return result;
}

}  // namespace allstep::launcher
