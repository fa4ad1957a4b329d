#include "runtime/bootstrap/cores.h"

#include <sched.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <thread>
#include <tuple>

#include "common/text.h"

namespace allstep::detail {
namespace {

int topology(int core, const char* property) {
  int value = 0;
  std::ifstream(concat("/sys/devices/system/cpu/cpu", core, "/topology/", property)) >> value;
  return value;
}

}  // namespace

Cores allowed_cores() {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return {};
  std::vector<std::tuple<int, int, int>> places;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &mask)) continue;
    places.emplace_back(topology(core, "physical_package_id"), topology(core, "core_id"), core);
  }
  std::ranges::sort(places);
  Cores cores;
  for (const auto& place : places) cores.push_back(std::get<2>(place));
  return cores;
}

Cores parse_core_list(const std::string& text) {
  Cores cores;
  std::istringstream list(text);
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    for (int core = first; core <= last; ++core) cores.push_back(core);
  }
  return cores;
}

Cores cores_near(const std::string& pci_address, const Cores& cores) {
  std::string address = pci_address;
  for (char& letter : address) letter = static_cast<char>(std::tolower(letter));
  std::string list;
  std::ifstream("/sys/bus/pci/devices/" + address + "/local_cpulist") >> list;
  const Cores local = parse_core_list(list);
  Cores near = cores;
  std::erase_if(near, [&](int core) { return std::ranges::find(local, core) == local.end(); });
  return near.empty() ? cores : near;
}

CoreShare share_cores(const std::vector<Cores>& allowed, int index) {
  const Cores& mine = allowed[index];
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

void pin_to(const Cores& cores) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int core : cores) CPU_SET(core, &mask);
  sched_setaffinity(0, sizeof mask, &mask);  // Where it is forbidden, the job runs unpinned.
}

}  // namespace allstep::detail
