#pragma once

#include <string>
#include <vector>

namespace allstep::detail {

/// Numbers of logical CPUs.
using Cores = std::vector<int>;

/// Those that the calling thread may run on, with the threads of each physical core side by side.
Cores allowed_cores();

/// Those of `cores` on the NUMA node of a PCI device such as "0000:3b:00.0", or all if none is.
Cores cores_near(const std::string& pci_address, const Cores& cores);

/// Reads a list such as "0-3,8".
Cores parse_core_list(const std::string& text);

struct CoreShare {
  int count = 0;  ///< How many cores this rank can count on. 0: ranks outnumber them.
  Cores own;      ///< Which ones, if they can be told apart from the others' shares.
};

/// Divides a machine among its ranks, each of which may use `allowed[i]`. Every core is handed out,
/// however few threads the ranks have, so that two jobs on a big machine do not crowd one corner.
CoreShare share_cores(const std::vector<Cores>& allowed, int index);

/// Restricts the calling thread, and those that it starts later.
void pin_to(const Cores& cores);

}  // namespace allstep::detail
