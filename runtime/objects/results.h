#pragma once

#include <allstep/gather.h>

#include <optional>
#include <vector>

#include "runtime/objects/outline.h"

namespace allstep::detail {

struct Gathered {
  std::vector<Value> values;  ///< Each rank's, or none if they went to another rank.
  std::optional<int> only_to;
};

/// Collective. gather_each() for what was computed from samples: it also throws on all ranks if
/// their samplers, or other shared settings, differ. If all ranks give the same `to`, only that
/// rank is sent anything.
Gathered gather_results(const Group& group, Outline outline, std::optional<int> to,
                        const Call& call);

}  // namespace allstep::detail
