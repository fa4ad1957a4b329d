#pragma once

#include <functional>
#include <optional>

#include "runtime/checkpoint/checkpoint_reader.h"
#include "runtime/checkpoint/directory.h"

namespace allstep::detail {

/// Collective. Has `restore` read the latest sound checkpoint, and returns its step, or nothing if
/// there are no checkpoints. Sets the damaged ones after it aside, and throws if all are.
std::optional<std::int64_t> resume_latest(const Group& group, const Directory& directory,
                                          const std::function<void(CheckpointReader&)>& restore,
                                          const Call& call);

}  // namespace allstep::detail
