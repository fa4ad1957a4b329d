#include <allstep/group.h>

#include "runtime/comm/connection.h"

namespace allstep {

Group Group::from_environment(const GroupOptions& options) {
  return Group(detail::connect(options));
}

}  // namespace allstep
