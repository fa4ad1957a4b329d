#include "runtime/bootstrap/cores.h"

#include <sched.h>

#include <algorithm>
#include <tuple>

#include "common/text.h"

namespace allstep::detail {

Cpus allowed_cores() {
  std::vector<std::tuple<int, int, int>> places;
  for (const int cpu : allowed_cpus()) {
    const auto topology = [&](const char* name) {
      return to_number<int>(trim(cpu_property(cpu, name))).value_or(0);
    };
    places.emplace_back(topology("topology/physical_package_id"), topology("topology/core_id"),
                        cpu);
  }
  std::ranges::sort(places);
  Cpus cores;
  for (const auto& place : places) cores.push_back(std::get<2>(place));
  return cores;
}

CoreShare share_cores(const std::vector<Cpus>& allowed, int index) {
  const Cpus& mine = allowed[index];
  std::size_t rivals = 1;  // This rank included.
  std::size_t position = 0;
  bool alike = true;
  for (int other = 0; other < std::ssize(allowed); ++other) {
    if (other == index || std::ranges::find_first_of(mine, allowed[other]) == mine.end()) continue;
    ++rivals;
    position += other < index;
    alike = alike && allowed[other] == mine;
  }
  CoreShare share{static_cast<int>(mine.size() / rivals)};
  if (alike && share.count > 0) {
    share.own.assign(mine.begin() + position * mine.size() / rivals,
                     mine.begin() + (position + 1) * mine.size() / rivals);
  }
  return share;
}

void pin_to(const Cpus& cores) {
  const cpu_set_t mask = cpu_mask(cores);
  sched_setaffinity(0, sizeof mask, &mask);  // Where it is forbidden, the job runs unpinned.
}

}  // namespace allstep::detail
