#include "common/cpus.h"

#include <algorithm>
#include <set>

#include "common/text.h"

namespace allstep::detail {

Cpus allowed_cpus() {
  cpu_set_t set;
  const bool known = sched_getaffinity(0, sizeof set, &set) == 0;
  Cpus cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    // The call fails only where there are more CPUs than the set can hold.
    if (!known || CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

Cpus parse_cpu_list(std::string_view list) {
  Cpus cpus;
  for (const auto& range : split(list, ",")) {
    const Words ends = split(range, "-");
    if (ends.empty()) continue;
    const int last = std::min(to_number<int>(ends.back()).value_or(-1), CPU_SETSIZE - 1);
    for (int cpu = to_number<int>(ends[0]).value_or(0); cpu <= last; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

cpu_set_t cpu_mask(const Cpus& cpus) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  return mask;
}

std::string cpu_property(int cpu, const char* name, const Path& sysfs) {
  const auto text = try_read_file(sysfs / concat("devices/system/cpu/cpu", cpu) / name);
  return std::string(trim(text.value_or("")));
}

Cpus cpus_near(const std::string& pci_address, Cpus cpus, const Path& sysfs) {
  const Path list = sysfs / "bus/pci/devices" / lower_case(pci_address) / "local_cpulist";
  const Cpus local = parse_cpu_list(try_read_file(list).value_or(""));
  std::erase_if(cpus, [&](int cpu) { return std::ranges::count(local, cpu) == 0; });
  return cpus;
}

std::vector<Path> control_groups(const Path& root) {
  std::vector<Path> groups;
  for (const auto& line : split(try_read_file(root / "proc/self/cgroup").value_or(""), "\n")) {
    if (!line.starts_with("0::/")) continue;
    Path group = root / "sys/fs";
    for (const auto& name : split("cgroup" + line.substr(3), "/")) groups.push_back(group /= name);
  }
  return groups;
}

int cpu_quota(const Path& root) {
  const auto read = [&](const Path& path) { return try_read_file(root / path).value_or(""); };
  long long cpus = CPU_SETSIZE;
  const auto limit = [&](const std::string& quota_and_period) {
    const Words fields = split(quota_and_period, " \n");
    if (fields.size() != 2) return;
    const auto quota = to_number<long long>(fields[0]).value_or(0);
    const auto period = to_number<long long>(fields[1]).value_or(0);
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota + period - 1) / period);
  };
  limit(read("sys/fs/cgroup/cpu/cpu.cfs_quota_us") + read("sys/fs/cgroup/cpu/cpu.cfs_period_us"));
  for (const Path& group : control_groups(root))
    limit(try_read_file(group / "cpu.max").value_or(""));
  return static_cast<int>(cpus);
}

int usable_cpus() { return std::min(static_cast<int>(allowed_cpus().size()), cpu_quota()); }

int usable_cores() {
  std::set<std::string> cores;
  for (const int cpu : allowed_cpus()) {
    const std::string siblings = cpu_property(cpu, "topology/thread_siblings_list");
    cores.insert(siblings.empty() ? std::to_string(cpu) : siblings);
  }
  return std::min(static_cast<int>(cores.size()), cpu_quota());
}

}  // namespace allstep::detail
