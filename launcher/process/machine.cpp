#include "launcher/process/machine.h"

#include <dlfcn.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>
#include <set>

#include "launcher/process/posix.h"
#include "launcher/process/text.h"

namespace allstep::launcher {
namespace {

/// The tightest quota, in whole CPUs, of this process's control group and those above it.
int cpu_quota() {
  long long cpus = CPU_SETSIZE;
  const auto limit = [&](const std::string& quota_and_period) {
    const Words fields = split(quota_and_period, " \n");
    if (fields.size() != 2) return;
    const auto quota = to_number<long long>(fields[0]).value_or(0);
    const auto period = to_number<long long>(fields[1]).value_or(0);
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota + period - 1) / period);
  };
  limit(read_file("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").value_or("") +
        read_file("/sys/fs/cgroup/cpu/cpu.cfs_period_us").value_or(""));
  for (const auto& line : split(read_file("/proc/self/cgroup").value_or(""), "\n")) {
    if (!line.starts_with("0::/")) continue;
    std::filesystem::path group = "/sys/fs";
    for (const auto& name : split("cgroup" + line.substr(3), "/")) {
      group /= name;
      limit(read_file(group / "cpu.max").value_or(""));
    }
  }
  return static_cast<int>(cpus);
}

/// A line "<bus id> <name>" for each device that the CUDA driver offers.
std::string ask_driver(void* driver) {
  const auto find = [&]<typename Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(driver, name));
    return function != nullptr;
  };
  int (*init)(unsigned) = nullptr;
  int (*get_device)(int*, int) = nullptr;
  int (*get_bus_id)(char*, int, int) = nullptr;
  int (*get_name)(char*, int, int) = nullptr;
  if (!find("cuInit", init) || !find("cuDeviceGet", get_device) ||
      !find("cuDeviceGetPCIBusId", get_bus_id) || !find("cuDeviceGetName", get_name) ||
      init(0) != 0) {
    return {};
  }
  std::string lines;
  for (int index = 0, device = 0; get_device(&device, index) == 0; ++index) {
    std::array<char, 256> bus_id{'?'};
    std::array<char, 256> name{'?'};
    get_bus_id(bus_id.data(), bus_id.size() - 1, device);
    get_name(name.data(), name.size() - 1, device);
    for (char& letter : bus_id) letter = static_cast<char>(std::tolower(letter));
    lines += concat(bus_id.data(), ' ', name.data(), '\n');
  }
  return lines;
}

}  // namespace

std::vector<int> allowed_cpus() {
  cpu_set_t set;
  const bool known = sched_getaffinity(0, sizeof set, &set) == 0;
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    // The call fails only where there are more CPUs than the set can hold.
    if (!known || CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<int> parse_cpu_list(std::string_view list) {
  std::vector<int> cpus;
  for (const auto& range : split(list, ",")) {
    const Words ends = split(range, "-");
    if (ends.empty()) continue;
    const int last = std::min(to_number<int>(ends.back()).value_or(-1), CPU_SETSIZE - 1);
    for (int cpu = to_number<int>(ends[0]).value_or(0); cpu <= last; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

int usable_cpus() { return std::min(static_cast<int>(allowed_cpus().size()), cpu_quota()); }

int usable_cores() {
  std::set<std::string> cores;
  for (const int cpu : allowed_cpus()) {
    const auto path = concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list");
    cores.insert(read_file(path).value_or(path));
  }
  return std::min(static_cast<int>(cores.size()), cpu_quota());
}

std::vector<Gpu> visible_gpus() {
  // Only the driver knows what containers, MIG and CUDA_VISIBLE_DEVICES leave. A child asks it, so
  // that the launcher keeps none of its threads and memory.
  Pipe answer = make_pipe();
  const pid_t child = fork();
  if (child < 0) throw_errno("start a process");
  if (child == 0) {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (driver != nullptr) write_all(answer.write.get(), ask_driver(driver));
    _exit(0);
  }
  answer.write = {};
  std::vector<Gpu> gpus;
  for (const auto& line : split(read_all(answer.read.get(), 1 << 16), "\n")) {
    const auto space = line.find(' ');
    gpus.push_back({line.substr(0, space), line.substr(space + 1)});
  }
  waitpid(child, nullptr, 0);
  return gpus;
}

}  // namespace allstep::launcher
