#include "trainer/tasks/input_watch.h"

#include <sys/inotify.h>
#include <sys/ioctl.h>

#include <cerrno>

#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

namespace fs = std::filesystem;

/// A folder's watch covers its files, but not its subfolders or what its links lead to.
std::vector<Path> paths_to_watch(const Path& input) {
  constexpr std::size_t kMost = 4096;
  std::vector<Path> paths{input};
  for (std::size_t next = 0; next < paths.size() && paths.size() < kMost; ++next) {
    std::error_code error;
    for (fs::directory_iterator at(paths[next], error), end; at != end; at.increment(error)) {
      if (at->is_symlink(error) || at->is_directory(error)) paths.push_back(at->path());
    }
  }
  paths.resize(std::min(paths.size(), kMost));
  return paths;
}

}  // namespace

InputWatch::InputWatch(const Path& input) : paths_(paths_to_watch(input)) {
  if (!is_present(input)) refuse("--input ", short_path(input), " does not exist");
}

void InputWatch::start() {
  events_ = detail::FileDescriptor(::inotify_init1(IN_CLOEXEC));
  for (const Path& path : paths_) {
    if (::inotify_add_watch(events_.get(), path.c_str(), IN_OPEN) < 0 && errno != ENOENT) {
      events_ = {};
      return;
    }
  }
}

bool InputWatch::has_events() const {
  int bytes = 0;
  return ::ioctl(events_.get(), FIONREAD, &bytes) == 0 && bytes > 0;
}

bool InputWatch::is_opened_by(const Task& task) const {
  if (task.size(Split::Test) > 0 && !has_events()) task.load({Split::Test, {0}, {0}});
  return has_events();
}

}  // namespace allstep::trainer
