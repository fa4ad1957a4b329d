#include "launcher/process/process.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>

#include "common/cpus.h"
#include "common/file.h"
#include "launcher/process/poller.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

std::vector<char*> pointers(const Words& words) {
  std::vector<char*> list;
  list.reserve(words.size() + 1);
  for (const auto& word : words) list.push_back(const_cast<char*>(word.c_str()));
  list.push_back(nullptr);
  return list;
}

[[noreturn]] void throw_start_error(const std::string& program, int error) {
  const bool lacks_interpreter = error == ENOENT && access(program.c_str(), F_OK) == 0;
  const char* reason = lacks_interpreter
                           ? "its interpreter is missing; check its #! line, also for a CRLF ending"
                           : std::strerror(error);
  throw ExitError(concat("cannot start ", program, ": ", reason),
                  error == ENOENT ? kNotFoundCode : kCannotExecuteCode);
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '=')) {
      environment.emplace(std::string(*entry, equals - *entry), equals + 1);
    }
  }
  return environment;
}

rlimit raise_open_file_limit() {
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit raised{before.rlim_max, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  return before;
}

pid_t spawn(const Launch& launch) {
  Words settings;
  for (const auto& [name, value] : launch.environment) {
    settings.emplace_back(name).append("=").append(value);
  }
  const auto arguments = pointers(launch.command);
  const auto environment = pointers(settings);
  const cpu_set_t cpus = cpu_mask(launch.cpus);
  sigset_t no_signals;
  sigemptyset(&no_signals);
  Pipe failure = make_pipe();
  const pid_t parent = getpid();

  const pid_t pid = fork();
  if (pid < 0) throw_errno("start a process");
  if (pid == 0) {
    // The parent has threads, so nothing here may allocate or lock.
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    dup2(launch.out, STDOUT_FILENO);
    dup2(launch.err, STDERR_FILENO);
    if (!launch.cpus.empty()) sched_setaffinity(0, sizeof cpus, &cpus);
    if (launch.open_files) setrlimit(RLIMIT_NOFILE, &*launch.open_files);
    sigprocmask(SIG_SETMASK, &no_signals, nullptr);
    execve(arguments[0], arguments.data(), environment.data());
    const auto error = static_cast<char>(errno);
    write_all(failure.write.get(), {&error, 1});
    _exit(kNotFoundCode);
  }
  failure.write = {};
  if (const auto error = read_all(failure.read.get(), 1); !error.empty()) {
    waitpid(pid, nullptr, 0);
    throw_start_error(launch.command[0], static_cast<unsigned char>(error[0]));
  }
  return pid;
}

void execute(const Words& command) {
  execv(command[0].c_str(), pointers(command).data());
  throw_start_error(command[0], errno);
}

int exit_code(int status) {
  return WIFSIGNALED(status) ? signal_code(WTERMSIG(status)) : WEXITSTATUS(status);
}

bool has_children() {
  siginfo_t ignored;
  return waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0;
}

std::optional<ProcessInfo> inspect(pid_t pid) {
  // "pid (name) state parent group ...", where the name may hold anything; see proc_pid_stat(5).
  const std::string status = try_read_file(concat("/proc/", pid, "/stat"), 1024).value_or("");
  const Words fields = split(status.substr(status.rfind(')') + 1), " ");
  if (fields.size() < 32) return std::nullopt;
  return ProcessInfo{.pid = pid,
                     .parent = std::stoi(fields[1]),
                     .group = std::stoi(fields[2]),
                     .stopped = fields[0] == "T",
                     .ignored_signals = std::stoul(fields[30]),
                     .caught_signals = std::stoul(fields[31])};
}

std::vector<ProcessInfo> list_children() {
  std::vector<ProcessInfo> children;
  if (!has_children()) return children;
  const pid_t self = getpid();
  std::error_code ignored;
  // /proc/self/task/*/children would be shorter, but not every kernel has it.
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto pid = to_number<pid_t>(entry.path().filename().native());
    const auto process = pid ? inspect(*pid) : std::nullopt;
    if (process && process->parent == self) children.push_back(*process);
  }
  return children;
}

void kill_descendants(const std::vector<ProcessInfo>& spared) {
  for (const Time deadline = Clock::now() + 10s; Clock::now() < deadline;) {
    auto children = list_children();
    std::erase_if(children, [&](const ProcessInfo& child) {
      return std::ranges::count(spared, child.pid, &ProcessInfo::pid) > 0;
    });
    if (children.empty()) return;
    for (const ProcessInfo& child : children) {
      // A whole group dies at once, so that it cannot fork faster than it is killed.
      if (child.group != getpgrp()) kill(-child.group, SIGKILL);
      kill(child.pid, SIGKILL);
    }
    std::this_thread::sleep_for(1ms);
    for (const auto& child : children) waitpid(child.pid, nullptr, WNOHANG);
  }
}

}  // namespace allstep::launcher
