#pragma once

#include "trainer/report/files.h"
#include "trainer/report/record.h"

namespace allstep::trainer {

/// Writes scalars in TensorBoard's format: a new file each time that a job starts or resumes.
class EventFile {
 public:
  /// Ends the names of these files, and of no other program's.
  static constexpr std::string_view kSuffix = ".allstep";

  /// Makes TensorBoard forget what earlier files say about the steps after `done`.
  EventFile(const Path& folder, std::int64_t done);

  /// Each figure under the tag "event/name".
  void write(const Record& record);

 private:
  void write_event(std::int64_t step, const std::string& fields);

  File file_;
};

}  // namespace allstep::trainer
