#pragma once

#include <vector>

#include "common/file.h"
#include "launcher/errors.h"

namespace allstep::launcher {

/// Keeps a process, and all that it starts, from changing the machine's files.
class Sandbox {
 public:
  enum class Way {
    /// Writes go to memory, where the processes find them again, and vanish with the last of them.
    Overlay,
    /// Writes fail. This is for where namespaces are forbidden, as in most containers.
    ReadOnly,
    /// The kernel allows neither.
    None,
  };

  /// `open` is the one folder that stays writable. Finds the best way, in a child process.
  explicit Sandbox(Path open);

  Way way() const { return way_; }
  /// Confines this process for good. It must have no other thread. In an overlay it finds no file
  /// of the `hidden` ones, and such a folder empty.
  void enter(const std::vector<Path>& hidden = {}) const;

 private:
  Path open_;
  Way way_ = Way::None;
};

}  // namespace allstep::launcher
