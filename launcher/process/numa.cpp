#include "launcher/process/numa.h"

#include <algorithm>
#include <map>

#include "common/cpus.h"
#include "common/text.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

/// Splits CPUs by a property, in the order of their numbers.
std::vector<Cpus> group_by(const Cpus& cpus, const std::filesystem::path& sysfs, const char* name) {
  std::vector<Cpus> groups;
  std::map<std::string, std::size_t> places;
  for (const int cpu : cpus) {
    const auto [place, fresh] = places.try_emplace(cpu_property(cpu, name, sysfs), groups.size());
    if (fresh) groups.emplace_back();
    groups[place->second].push_back(cpu);
  }
  return groups;
}

Cpus local_cpus(const GpuInfo& gpu, const Cpus& allowed, const std::filesystem::path& sysfs) {
  Cpus cpus = cpus_near(gpu.bus_id, allowed, sysfs);
  if (cpus.empty()) {
    throw UsageError(
        concat("--numa-binding: this job may use no CPU near the GPU at ", gpu.bus_id));
  }
  return cpus;
}

}  // namespace

NumaBinding parse_numa_binding(const std::string& name) {
  if (name == "node") return NumaBinding::Node;
  if (name == "socket") return NumaBinding::Socket;
  if (name == "exclusive") return NumaBinding::Exclusive;
  if (name == "core-complex") return NumaBinding::CoreComplex;
  throw UsageError(
      concat("--numa-binding must be node, socket, exclusive or core-complex, not '", name, "'"));
}

std::vector<Cpus> bind_near_gpus(NumaBinding binding, int workers, const std::vector<GpuInfo>& gpus,
                                 const Cpus& allowed, const std::filesystem::path& sysfs) {
  if (workers > std::ssize(gpus)) {
    throw UsageError(concat("--numa-binding needs a GPU for each worker; workers: ", workers,
                            ", GPUs: ", gpus.size()));
  }
  std::vector<Cpus> near(workers);
  for (int worker = 0; worker < workers; ++worker) {
    near[worker] = local_cpus(gpus[worker], allowed, sysfs);
  }
  if (binding == NumaBinding::Node) return near;

  std::vector<Cpus> bound(workers);
  for (int worker = 0; worker < workers; ++worker) {
    const Cpus& node = near[worker];
    const auto sharers = std::ranges::count(near, node);
    const auto place = std::count(near.begin(), near.begin() + worker, node);
    if (binding == NumaBinding::Socket) {
      for (Cpus& socket : group_by(allowed, sysfs, "topology/physical_package_id")) {
        if (std::ranges::count(socket, node[0]) > 0) bound[worker] = std::move(socket);
      }
    } else if (binding == NumaBinding::CoreComplex) {
      const auto complexes = group_by(node, sysfs, "cache/index3/shared_cpu_list");
      bound[worker] = complexes[place % std::ssize(complexes)];
    } else {
      const auto cores = group_by(node, sysfs, "topology/thread_siblings_list");
      const auto count = std::ssize(cores);
      if (count < sharers) {
        throw UsageError(concat("--numa-binding exclusive: ", sharers, " workers share a NUMA node",
                                " with only ", count, " usable cores"));
      }
      for (auto core = count * place / sharers; core < count * (place + 1) / sharers; ++core) {
        bound[worker].insert(bound[worker].end(), cores[core].begin(), cores[core].end());
      }
    }
  }
  return bound;
}

}  // namespace allstep::launcher
