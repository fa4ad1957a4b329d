#include "runtime/checkpoint/directory.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <thread>

#include "collectives/diagnosis.h"
#include "common/deadline.h"
#include "common/file.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";

constexpr const char* kLockName = ".lock";

bool leads_to(const fs::path& path, const FileDescriptor& file) {
  struct stat named{};
  struct stat held{};
  if (::stat(path.c_str(), &named) == 0 && ::fstat(file.get(), &held) == 0) {
    return named.st_dev == held.st_dev && named.st_ino == held.st_ino;
  }
  if (errno != ENOENT && errno != ENOTDIR && errno != ESTALE) throw_errno("find " + path.string());
  return false;
}

/// Of equal scores the earliest. `steps` has the latest first.
template <typename Score>
std::optional<std::int64_t> best_of(const std::vector<std::int64_t>& steps, const Score& score) {
  std::optional<std::pair<double, std::int64_t>> best;
  for (const std::int64_t step : steps) {
    const std::optional<double> found = score(step);
    if (found && (!best || *found <= best->first)) best = {*found, step};
  }
  return best ? std::optional(best->second) : std::nullopt;
}

std::vector<fs::directory_entry> list(const fs::path& directory) {
  std::error_code error;
  const fs::directory_iterator first(directory, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    throw Error(concat("cannot list ", directory.string(), ": ", error.message()));
  }
  return {first, fs::directory_iterator()};
}

bool is_ours(const std::string& name) {
  const std::size_t dot = name.find_first_not_of("0123456789", 5);
  if (!name.starts_with("rank-") || dot == 5 || dot == std::string::npos)
    return name == kManifestName;
  const std::string suffix = name.substr(dot);
  return suffix == ".safetensors" || suffix == ".receipt" || suffix == ".receipt.partial";
}

/// `path`, or a longer name if that is taken.
fs::path unused_name(fs::path path) {
  while (fs::exists(fs::symlink_status(path))) path += "_";
  return path;
}

}  // namespace

std::string checkpoint_name(std::int64_t step) {
  constexpr std::size_t kDigits = 9;
  const std::string number = std::to_string(step);
  return std::string(kPrefix)
      .append(kDigits - std::min(number.size(), kDigits), '0')
      .append(number);
}

Manifest read_manifest(const fs::path& folder) {
  const fs::path path = folder / kManifestName;
  const MappedFile file(path);
  try {
    return parse_manifest(file.bytes());
  } catch (const NewerFormat& error) {
    throw NewerFormat(concat("cannot read ", path.string(), ": ", error.what()));
  } catch (const Error& error) {
    throw Error(concat("cannot read ", path.string(), ": ", error.what()));
  }
}

// Absolute, because a background thread uses it while the program may change its directory.
Directory::Directory(const fs::path& path) {
  if (path.empty()) throw Error("checkpoints need a directory");
  path_ = fs::absolute(path);
}

fs::path Directory::folder(std::int64_t step) const { return path_ / checkpoint_name(step); }

fs::path Directory::partial(std::int64_t step, const std::string& token) const {
  return folder(step) += ".partial-" + token;
}

std::vector<Directory::Entry> Directory::entries() const {
  std::vector<Entry> entries;
  for (const fs::directory_entry& found : list(path_)) {
    const std::string name = found.path().filename();
    std::int64_t step = -1;
    if (name.starts_with(kPrefix)) {
      std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
    }
    const std::string plain = checkpoint_name(step);
    if (step >= 0 && name.starts_with(plain) && (found.is_symlink() || found.is_directory())) {
      entries.push_back({step, name.substr(plain.size()), found.path()});
    }
  }
  std::ranges::sort(entries, std::greater(), &Entry::step);
  return entries;
}

// A record lock ends with its process, is not inherited by forked loader workers, and works on NFS.
bool Directory::lock(std::chrono::milliseconds patience) {
  const fs::path path = path_ / kLockName;
  lock_ = FileDescriptor(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_) throw_errno("write to the checkpoint directory " + path_.string());
  Deadline deadline(patience);
  struct flock whole{.l_type = F_WRLCK, .l_whence = SEEK_SET};
  while (::fcntl(lock_.get(), F_SETLK, &whole) != 0) {
    if (errno != EAGAIN && errno != EACCES && errno != EINTR) {
      warn(concat("the file system of ", path_.string(),
                  " has no locks, so nothing keeps a second job out of it"));
      break;
    }
    if (deadline.has_passed()) {
      lock_ = {};
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

void Directory::take() {
  std::error_code error;
  if (fs::create_directories(path_, error)) sync_directory(path_ / "..");
  if (error) {
    throw Error(
        concat("cannot make the checkpoint directory ", path_.string(), ": ", error.message()));
  }
  // The holder may be a killed job that has not quite ended.
  if (!lock(std::chrono::seconds(2))) {
    throw Error(concat("another job is using the checkpoint directory ", path_.string()));
  }
  require_same();
  tidy();
}

void Directory::take_over() {
  if (!lock_) lock({});
  tidy();
}

void Directory::require_same() {
  if (!held_) held_ = FileDescriptor(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!held_) throw_errno("open the checkpoint directory " + path_.string());
  if (const auto problem = loss()) throw Error(*problem);
  if (!lock_ || leads_to(path_ / kLockName, lock_)) return;
  // A purge of old files may have taken the lock's, and nothing else.
  if (!fs::exists(path_ / kLockName) && lock({})) return;
  throw Error(concat("the lock of the checkpoint directory ", path_.string(),
                     " was deleted while this job ran, and another job has taken the directory"));
}

std::optional<std::string> Directory::loss() const {
  if (!held_ || leads_to(path_, held_)) return std::nullopt;
  return concat("the checkpoint directory ", path_.string(),
                " was deleted, moved or replaced while this job ran");
}

void Directory::tidy() const {
  for (const Entry& entry : entries()) {
    if (fs::is_symlink(entry.path)) continue;
    if (entry.suffix == ".old" && !fs::exists(folder(entry.step)) &&
        fs::exists(entry.path / kManifestName)) {
      rename_path(entry.path, folder(entry.step));
    } else if (entry.suffix == ".old" || entry.suffix.starts_with(".partial-")) {
      remove(entry.path);
    }
  }
}

std::vector<std::int64_t> Directory::steps() const {
  std::vector<std::int64_t> steps;
  for (const Entry& entry : entries()) {
    if (entry.suffix.empty()) steps.push_back(entry.step);
  }
  return steps;
}

std::optional<double> Directory::score(std::int64_t step) const {
  try {
    return read_manifest(folder(step)).score;
  } catch (const Unavailable&) {
    throw;
  } catch (const Error&) {
    return std::nullopt;  // resume() reports a damaged one if it is ever needed.
  }
}

std::optional<double> Directory::known_score(std::int64_t step) const {
  const std::lock_guard lock(scores_mutex_);
  const auto known = scores_.find(step);
  return known != scores_.end() ? known->second : scores_.emplace(step, score(step)).first->second;
}

void Directory::forget_score(std::int64_t step) const {
  const std::lock_guard lock(scores_mutex_);
  scores_.erase(step);
}

std::optional<std::int64_t> Directory::best() const {
  return best_of(steps(), [this](std::int64_t step) { return score(step); });
}

void Directory::commit(const fs::path& partial, std::int64_t step) const {
  forget_score(step);
  sync_directory(partial);
  const fs::path old = folder(step) += ".old";
  const bool is_link = fs::is_symlink(folder(step));
  const bool replaces = !is_link && fs::exists(folder(step));
  if (is_link) retire(step);
  if (replaces) rename_path(folder(step), old);
  rename_path(partial, folder(step));
  sync_directory(path_);
  if (!replaces) return;
  // What the user has put beside the old files stays with the step.
  for (const fs::directory_entry& found : list(old)) {
    const fs::path name = found.path().filename();
    if (!is_ours(name)) rename_path(found.path(), folder(step) / name);
  }
  remove(old);
}

void Directory::set_aside(std::int64_t step) const {
  rename_path(folder(step), unused_name(folder(step) += ".damaged"));
}

void Directory::retire(std::int64_t step) const {
  forget_score(step);
  const fs::path target = unused_name(fs::is_symlink(folder(step)) ? folder(step) += ".retired"
                                                                   : partial(step, "deleted"));
  rename_path(folder(step), target);
  remove(target);
}

void Directory::prune(int keep) const {
  const std::vector<std::int64_t> all = steps();
  if (std::ssize(all) <= keep) return;
  const std::optional<std::int64_t> kept =
      best_of(all, [this](std::int64_t step) { return known_score(step); });
  for (std::size_t index = keep; index < all.size(); ++index) {
    if (all[index] != kept && !fs::is_symlink(folder(all[index]))) retire(all[index]);
  }
}

void Directory::clear() const {
  for (const Entry& entry : entries()) {
    if (entry.suffix.empty()) retire(entry.step);
    if (entry.suffix.starts_with(".damaged")) remove(entry.path);
  }
  sync_directory(path_);
}

void Directory::remove(const fs::path& folder) {
  std::error_code ignored;  // What cannot be deleted now is tried again by the next job.
  if (fs::is_symlink(folder, ignored)) return;
  const fs::directory_iterator end;
  for (fs::directory_iterator entry(folder, ignored); entry != end; entry.increment(ignored)) {
    if (is_ours(entry->path().filename())) fs::remove(entry->path(), ignored);
  }
  fs::remove(folder, ignored);
}

}  // namespace allstep::detail
