#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "launcher/logs/console.h"
#include "launcher/logs/log_options.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {

/// A log file. If it cannot be written, the user is told once and the job goes on.
class LogFile {
 public:
  LogFile(std::filesystem::path path, Console& console);
  void append(std::string_view bytes);

 private:
  std::filesystem::path path_;
  Console& console_;
  FileDescriptor file_;
};

/// The job's logs in torchrun's layout, RUNID_RANDOM/attempt_N/LOCALRANK/, with stdout.log,
/// stderr.log and error.json. If the user asked for no files, the folder is temporary and holds
/// only the workers' error files.
class LogFolder {
 public:
  LogFolder(const LogOptions& options, const std::string& run_id, Console& console);
  LogFolder(const LogFolder&) = delete;
  LogFolder& operator=(const LogFolder&) = delete;
  ~LogFolder();

  /// The next two methods make the folder that they return. Empty if there is nowhere to write.
  std::filesystem::path attempt(int number) const;
  std::filesystem::path worker(int attempt_number, int local_rank) const;

 private:
  std::filesystem::path make(const std::filesystem::path& below_root) const;

  std::filesystem::path root_;
  bool wanted_;
};

}  // namespace allstep::launcher
