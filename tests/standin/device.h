#pragma once

#include <c10/core/Device.h>

#include <array>
#include <atomic>
#include <string_view>

#include "tests/standin/memory.h"
#include "tests/standin/streams.h"

namespace allstep::standin {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

/// Each process sees one device, which is its own.
inline c10::Device only_device() { return {kType, 0}; }

/// What belongs to the calling thread.
struct ThreadState {
  int stream = 0;
  bool launches = false;  ///< Whether it has launched anything, which a watchdog never does.
  int polls = 0;          ///< How often it has asked for a collective's end since its last launch.
};
ThreadState& this_thread();

/// A graph capture in CUDA's global mode. Operators still run, and nothing can be replayed.
class Capture {
 public:
  void begin(int stream);
  /// Returns whether the capture is still valid.
  bool end();
  bool is_on(int stream) const { return stream_ == stream; }

  /// For a call that no thread may make during a capture. Invalidates it, if there is one.
  bool forbids_call();

 private:
  std::atomic<int> stream_ = -1;
  std::atomic<bool> valid_ = true;
};

/// The names of the latest operators, and how many there have been.
class LaunchLog {
 public:
  /// `name` has to be null-terminated, and to last.
  void add(std::string_view name) { names_[count_++ % names_.size()] = name.data(); }
  std::int64_t count() const { return count_; }
  const char* name(std::int64_t number) const { return names_[number % names_.size()]; }

 private:
  std::array<std::atomic<const char*>, 1 << 16> names_{};
  std::atomic<std::int64_t> count_ = 0;
};

struct Device {
  /// Blocks the host until `moment`, and counts that.
  void wait_for(const Moment& moment);
  void wait_for_current_stream() { wait_for(streams.now(this_thread().stream)); }
  /// Whether `moment` has passed, without blocking.
  bool query(const Moment& moment);
  void host_has_seen(const Moment& moment);

  Streams streams;
  Memory memory;
  PinnedMemory pinned;
  Capture capture;
  LaunchLog launches;
  std::atomic<std::int64_t> host_waits = 0;
  std::atomic<std::int64_t> bytes_moved = 0;
  std::atomic<int> graphs = 0;  ///< Those that a test says are alive.
};

/// LibTorch's registries take one backend for the whole process, and use it until the very end.
Device& device();

}  // namespace allstep::standin
