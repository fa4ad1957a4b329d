#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/gpus.h"
#include "launcher/errors.h"

namespace allstep::launcher {

enum class NumaBinding {
  /// The NUMA node of the worker's GPU.
  Node,
  /// The socket of that node.
  Socket,
  /// An equal share of that node's cores.
  Exclusive,
  /// The CPUs behind one last-level cache of that node, a different one while there are enough.
  CoreComplex,
};

NumaBinding parse_numa_binding(const std::string& name);

/// The CPUs for each of `workers`, of which the n-th uses the n-th GPU.
std::vector<std::vector<int>> bind_near_gpus(NumaBinding binding, int workers,
                                             const std::vector<GpuInfo>& gpus,
                                             const std::vector<int>& allowed,
                                             const std::filesystem::path& sysfs);

}  // namespace allstep::launcher
