#pragma once

#include <memory>
#include <string_view>
#include <thread>

#include "launcher/process/poller.h"

namespace allstep::launcher {

/// Writes to a descriptor from a thread of its own, so that a slow reader never blocks the caller.
/// O_NONBLOCK would not do: the flag is shared with the shell and whoever else writes there.
class Writer {
 public:
  explicit Writer(int descriptor) : descriptor_(descriptor) {}
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  /// Abandons what is not yet written.
  ~Writer();

  /// Once a write has failed, as when the reader has gone, bytes are dropped.
  void write(std::string_view bytes);
  /// The number of bytes not yet written.
  std::size_t backlog() const;
  /// The errno of the write that failed, or 0.
  int error() const;
  /// Wakes the poller if the backlog shrinks. Call it before looking at the backlog.
  void watch(Poller& poller) const;

 private:
  struct Queue;

  int descriptor_;
  std::shared_ptr<Queue> queue_;
  std::thread thread_;
};

}  // namespace allstep::launcher
