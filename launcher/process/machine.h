#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace allstep::launcher {

/// The CPUs that this process may run on.
std::vector<int> allowed_cpus();

/// Parses the kernel's "0-3,8".
std::vector<int> parse_cpu_list(std::string_view list);

/// How many CPUs this process can keep busy, within its affinity and its container's quota.
int usable_cpus();

/// The same, with the hardware threads of a core counted once.
int usable_cores();

struct Gpu {
  /// As sysfs spells it: "0000:3b:00.0".
  std::string bus_id;
  std::string name;
};

/// The GPUs that a worker would see, in CUDA's order. None without a driver.
std::vector<Gpu> visible_gpus();

}  // namespace allstep::launcher
