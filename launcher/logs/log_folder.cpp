#include "launcher/logs/log_folder.h"

#include <fcntl.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include "common/host.h"

namespace allstep::launcher {

namespace fs = std::filesystem;

LogFile::LogFile(fs::path path, Console& console)
    : path_(std::move(path)),
      console_(console),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (!file_) throw_errno("create " + path_.string());
}

void LogFile::append(std::string_view bytes) {
  if (!file_ || write_all(file_.get(), bytes)) return;
  const std::string reason = std::strerror(errno);
  console_.say(concat("warning: the job goes on without ", path_.string(), ": ", reason));
  file_ = {};
}

LogFolder::LogFolder(const LogOptions& options, const std::string& run_id, Console& console)
    : wanted_(!options.folder.empty() || options.redirects.any() || options.tee.any() ||
              !options.duplicate_filters[Stdout].empty() ||
              !options.duplicate_filters[Stderr].empty()) {
  if (options.folder == "/dev/null") return;
  const fs::path parent = fs::absolute(
      options.folder.empty() ? environment_variable("TMPDIR").value_or("/tmp") : options.folder);
  std::error_code error;
  if (wanted_) fs::create_directories(parent, error);
  const std::string name = replace_all(run_id.substr(0, 100), "/", "_") + "_XXXXXX";
  std::string root = parent / (options.folder.empty() ? "allstep_" + name : name);
  if (!error && mkdtemp(root.data()) == nullptr) error.assign(errno, std::generic_category());
  if (!error) root_ = root;
  if (wanted_ && error) {
    throw UsageError(concat("cannot write logs in ", parent.string(), ": ", error.message()));
  }
  if (wanted_ && options.folder.empty()) console.say("logs are in " + root);
}

LogFolder::~LogFolder() {
  std::error_code ignored;
  if (!wanted_ && !root_.empty()) fs::remove_all(root_, ignored);
}

fs::path LogFolder::attempt(int number) const { return make(concat("attempt_", number)); }

fs::path LogFolder::worker(int attempt_number, int local_rank) const {
  return make(concat("attempt_", attempt_number, '/', local_rank));
}

fs::path LogFolder::make(const fs::path& below_root) const {
  if (root_.empty()) return {};
  fs::path folder = root_ / below_root;
  std::error_code error;
  fs::create_directories(folder, error);
  if (error && wanted_) throw Error(concat("cannot make ", folder.string(), ": ", error.message()));
  return error ? fs::path() : folder;
}

}  // namespace allstep::launcher
