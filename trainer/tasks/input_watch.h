#pragma once

#include <allstep/task.h>

#include "common/file_descriptor.h"

namespace allstep::trainer {

/// Tells whether a C++ task opens --input. One that does not would be run on its test data.
///
/// TaskContext::input is a plain path, whose use cannot be seen, so this asks inotify.
class InputWatch {
 public:
  /// Lists what lies below the path, which another rank's watch would take for its task's doing.
  explicit InputWatch(const std::filesystem::path& input);
  /// Call it once all ranks have made theirs, and before the task is made.
  void start();

  /// False if the system would not watch the path.
  bool is_watching() const { return static_cast<bool>(events_); }
  /// Whether the path or anything below it is opened by the time that `task` has loaded a sample.
  bool is_opened_by(const Task& task) const;

 private:
  bool has_events() const;

  std::vector<std::filesystem::path> paths_;
  detail::FileDescriptor events_;
};

}  // namespace allstep::trainer
