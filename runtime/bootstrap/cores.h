#pragma once

#include <vector>

#include "common/cpus.h"

namespace allstep::detail {

/// allowed_cpus(), with the threads of each physical core side by side.
Cpus allowed_cores();

struct CoreShare {
  int count = 0;  ///< How many cores this rank can count on. 0: ranks outnumber them.
  Cpus own;       ///< Which ones, if they can be told apart from the others' shares.
};

/// Divides a machine among its ranks, each of which may use `allowed[i]`. Every core is handed out,
/// however few threads the ranks have, so that two jobs on a big machine do not crowd one corner.
CoreShare share_cores(const std::vector<Cpus>& allowed, int index);

/// Restricts the calling thread, and those that it starts later.
void pin_to(const Cpus& cores);

}  // namespace allstep::detail
