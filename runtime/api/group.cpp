#include <allstep/group.h>

#include "runtime/comm/connection.h"
#include "runtime/verify/verifier.h"

namespace allstep {

Group Group::from_environment(const GroupOptions& options) {
  if (const detail::Verifier* verifier = detail::Verifier::active()) verifier->seed_if_unseeded();
  return Group(detail::connect(options));
}

}  // namespace allstep
