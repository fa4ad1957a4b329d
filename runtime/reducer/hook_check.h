#pragma once

#include <allstep/call.h>

#include <vector>

#include "runtime/reducer/parameters.h"

namespace allstep::detail {

/// Watches, for one backward, the hooks that register_hook() has put on parameters.
///
/// Such a hook sees this rank's part of the gradient. The sum of its results is one process's only
/// if it is linear, like a mask, or changes nothing.
class HookCheck {
 public:
  explicit HookCheck(const Parameters& parameters);
  HookCheck(const HookCheck&) = delete;
  HookCheck& operator=(const HookCheck&) = delete;
  ~HookCheck();

  /// Tries each hook that has changed a gradient on three more, and throws unless it is linear.
  void verify(const Call& call) const;

 private:
  class Watcher;

  const Parameters& parameters_;
  std::vector<int> hooked_;
};

}  // namespace allstep::detail
