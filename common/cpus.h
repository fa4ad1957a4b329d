#pragma once

#include <sched.h>

#include <string>
#include <string_view>
#include <vector>

#include "common/file.h"

// The machine's processors. Where a function takes `sysfs` or `root`, a test can stand in for it.
namespace allstep::detail {

/// Numbers of logical CPUs.
using Cpus = std::vector<int>;

/// Those that the calling thread may run on, in the order of their numbers.
Cpus allowed_cpus();

/// Parses the kernel's "0-3,8".
Cpus parse_cpu_list(std::string_view list);

/// For sched_setaffinity().
cpu_set_t cpu_mask(const Cpus& cpus);

/// A file of the CPU's folder, such as "topology/core_id". Empty if there is none.
std::string cpu_property(int cpu, const char* name, const Path& sysfs = "/sys");

/// Those of `cpus` on the NUMA node of a PCI device such as "0000:3B:00.0"; perhaps none.
Cpus cpus_near(const std::string& pci_address, Cpus cpus, const Path& sysfs = "/sys");

/// The folders of this process's control group and of those above it.
std::vector<Path> control_groups(const Path& root = "/");

/// Their tightest quota, in whole CPUs. CPU_SETSIZE if there is none.
int cpu_quota(const Path& root = "/");

/// How many CPUs this process can keep busy, within its affinity and its container's quota.
int usable_cpus();

/// The same, with the hardware threads of a core counted once.
int usable_cores();

}  // namespace allstep::detail
