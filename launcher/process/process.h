#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/text.h"
#include "launcher/errors.h"

namespace allstep::launcher {

using Environment = std::map<std::string, std::string>;

Environment current_environment();

/// Allows descriptors for many workers and nodes. Returns the limit before, which programs expect.
rlimit raise_open_file_limit();

struct Launch {
  /// The first word is the program's path.
  Words command;
  Environment environment;
  int out = 1;
  int err = 2;
  /// Empty: the CPUs of the caller.
  std::vector<int> cpus;
  std::optional<rlimit> open_files;
};

/// Starts a program as the leader of a new session. It is killed if the calling thread dies.
pid_t spawn(const Launch& launch);

/// Becomes the program.
[[noreturn]] void execute(const Words& command);

/// The exit code that a shell gives for a wait status.
int exit_code(int status);

struct ProcessInfo {
  pid_t pid;
  pid_t parent;
  pid_t group;
  bool stopped;
  /// Bit n - 1 stands for signal n.
  unsigned long ignored_signals;
  unsigned long caught_signals;

  bool ignores(int signal) const { return (ignored_signals >> (signal - 1) & 1) != 0; }
  bool catches(int signal) const { return (caught_signals >> (signal - 1) & 1) != 0; }
};

/// Nothing if the process is gone.
std::optional<ProcessInfo> inspect(pid_t pid);

/// Whether this process has children, dead ones included.
bool has_children();
std::vector<ProcessInfo> list_children();

/// Kills and reaps all children but the `spared`, and the orphans that then fall to this process,
/// which must be a subreaper. Gives up on processes that are stuck in the kernel.
void kill_descendants(const std::vector<ProcessInfo>& spared = {});

}  // namespace allstep::launcher
