#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include <map>
#include <system_error>
#include "common/address.h"
#include "common/cpus.h"
#include "common/file.h"
#include "common/gpus.h"
#include "common/host.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/program.h"
#include "launcher/process/poller.h"
#include "launcher/process/posix.h"
#include "launcher/process/process.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Duration kCheckLimit = 90s;

void section(std::string_view title, const Words& lines) {
  print(concat(title, "\n  ", join(lines, "\n  "), '\n'));
}

struct Outcome {
  int code = 0;
  Words lines;
};

/// A broken driver is what the doctor is called for, so no check may hang it.
Outcome capture(const Words& command) {
  Pipe output = make_pipe();
  const pid_t pid = spawn({.command = command,
                           .environment = current_environment(),
                           .out = output.write.get(),
                           .err = output.write.get()});
  output.write = {};
  std::string text;
  std::array<char, 4096> chunk{};
  for (const Time deadline = Clock::now() + kCheckLimit;;) {
    Poller poller;
    poller.watch(output.read.get());
    poller.wake_at(deadline);
    poller.wait();
    if (Clock::now() >= deadline) {
      kill(-pid, SIGKILL);
      text += concat("\nno end after ", in_seconds(kCheckLimit), " s");
      break;
    }
    if (!poller.ready(output.read.get())) continue;
    const auto count = read(output.read.get(), chunk.data(), chunk.size());
    if (count <= 0) break;
    text.append(chunk.data(), count);
  }
  int status = 0;
  waitpid(pid, &status, 0);
  Outcome outcome{.code = exit_code(status)};
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) outcome.lines.push_back(line);
  return outcome;
}

Words describe_machine() {
  utsname system{};
  uname(&system);
  const auto memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) >> 20;
  return {concat("host: ", host_name(), ", ", system.sysname, ' ', system.release, ", ",
                 system.machine),
          concat("usable CPUs: ", usable_cpus(), ", cores: ", usable_cores()),
          concat("memory: ", memory, " MiB")};
}

Words describe_gpus(const GpuProbe& probe) {
  Words lines;
  for (const GpuInfo& gpu : probe.gpus) {
    lines.push_back(concat(lines.size(), ": ", gpu.name, " at ", gpu.bus_id));
  }
  if (probe.outcome == GpuProbe::Outcome::DriverFails) lines.push_back("FAILED: " + probe.problem);
  if (lines.empty()) lines.emplace_back("none found");
  const Words driver = split(try_read_file("/proc/driver/nvidia/version").value_or(""), "\n");
  lines.push_back("driver: " + (driver.empty() ? "none loaded" : driver[0]));
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    lines.push_back(concat("CUDA_VISIBLE_DEVICES=", visible));
  }
  return lines;
}

std::string describe_mpirun() {
  const auto mpirun = find_on_path("mpirun");
  if (!mpirun) return "not on PATH; --hosts and the mpi backend need it";
  const Outcome version = capture({*mpirun, "--version"});
  return concat(*mpirun, ": ", version.lines.empty() ? "no version" : version.lines[0]);
}

bool check_shared_memory() {
  constexpr off_t kTrial = 16 << 20;
  const FileDescriptor memory(memfd_create("allstep-doctor", MFD_CLOEXEC));
  const int error = memory ? posix_fallocate(memory.get(), 0, kTrial) : errno;
  Words lines{error == 0 ? "memfd: works" : concat("memfd: FAILED: ", std::strerror(error))};
  if (struct statvfs shm{}; statvfs("/dev/shm", &shm) == 0) {
    lines.push_back(concat("/dev/shm: ", shm.f_bavail * shm.f_frsize >> 20,
                           " MiB free (NCCL and MPI use it; the shm backend does not)"));
  }
  section("Shared memory", lines);
  return error == 0;
}

Words describe_interfaces() {
  std::map<std::string, Words> addresses;
  try {
    for (const net::Interface& each : net::list_interfaces()) {
      addresses[each.name].push_back(each.address.host());
    }
  } catch (const std::system_error& error) {
    return {"cannot list them: " + error.code().message()};
  }
  Words lines;
  for (const auto& [name, list] : addresses) lines.push_back(concat(name, ": ", join(list)));
  if (!addresses.contains("lo")) lines.emplace_back("loopback is down; every job needs it");
  return lines;
}

bool check(std::string_view title, const Words& command) {
  Outcome outcome = capture(command);
  if (outcome.code != 0) outcome.lines.push_back(concat("FAILED with code ", outcome.code));
  section(title, outcome.lines);
  return outcome.code == 0;
}

}  // namespace

int doctor() {
  print(concat("allstep " ALLSTEP_VERSION " at ", own_executable().string(), '\n'));
  const auto bench = find_companion("allstep-bench");
  bool healthy = true;
  if (bench) {
    healthy = check("Built in", {*bench, "--describe"});
  } else {
    section("Built in", {"the launcher only: there is no allstep-bench beside it or on PATH"});
  }
  section("Machine", describe_machine());
  const GpuProbe probe = probe_gpus_in_child();
  section("GPUs", describe_gpus(probe));
  healthy = probe.outcome != GpuProbe::Outcome::DriverFails && healthy;
  section("mpirun", {describe_mpirun()});
  healthy = check_shared_memory() && healthy;
  section("Interfaces", describe_interfaces());
  if (bench) {
    const Words trial{own_executable(), "bench", "--standalone", "--bytes", "4096,1048576"};
    healthy = check("All-reduce", trial) && healthy;
  }
  print(healthy ? "No problem found.\n" : "Some checks FAILED.\n");
  return healthy ? 0 : 1;
}

}  // namespace allstep::launcher
