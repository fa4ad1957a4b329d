#include "launcher/verify/sandbox.h"

#include <fcntl.h>
#include <linux/landlock.h>
#include <linux/magic.h>
#include <mntent.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "common/text.h"

namespace allstep::launcher {
namespace {

namespace fs = std::filesystem;

bool is_below(const Path& path, const Path& folder) {
  return path != folder && std::ranges::mismatch(folder, path).in1 == folder.end();
}

std::set<Path> mount_points() {
  std::set<Path> points;
  FILE* const table = setmntent("/proc/self/mounts", "re");
  if (table == nullptr) throw_errno("read the mount table");
  while (const mntent* entry = getmntent(table)) points.emplace(entry->mnt_dir);
  endmntent(table);
  return points;
}

/// Makes a user namespace too if the mount namespace needs that, and returns whether it has.
bool enter_mount_namespace() {
  const std::string user = concat(getuid(), ' ', getuid(), " 1");
  const std::string group = concat(getgid(), ' ', getgid(), " 1");
  const bool needs_user = unshare(CLONE_NEWNS) != 0;
  if (needs_user) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) throw_errno("make a mount namespace");
    File::create("/proc/self/setgroups").write("deny");
    File::create("/proc/self/uid_map").write(user);
    File::create("/proc/self/gid_map").write(group);
  }
  if (mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0)
    throw_errno("unshare mounts");
  return needs_user;
}

void mount_in_place(const Path& source, const Path& target) {
  if (mount(source.c_str(), target.c_str(), nullptr, MS_BIND | MS_REC, nullptr) != 0) {
    throw_errno("mount " + source.string());
  }
}

/// A second tree of all files, in which each file system has a layer in memory on top.
class Mirror {
 public:
  explicit Mirror(const Path& memory) : memory_(memory), root_(memory / "root") {
    if (mount("allstep", memory.c_str(), "tmpfs", 0, nullptr) != 0) throw_errno("mount a tmpfs");
    fs::create_directory(root_);
    mount_in_place(root_, root_);
  }

  Path place_of(const Path& path) const { return root_ / path.relative_path(); }

  /// What this user cannot reach is left out.
  void add(const Path& path) {
    if (path == "/proc" || path == "/sys" || path == "/dev") {
      return mount_in_place(path, place_of(path));
    }
    std::error_code unreachable;
    const bool is_folder = fs::is_directory(path, unreachable);
    if (!fs::exists(place_of(path), unreachable)) return;
    const std::vector<Path> inner = mounts_right_below(path);
    if (is_folder && add_overlay(path)) {
      for (const Path& point : inner) add(point);
    } else if (inner.empty()) {
      add_read_only(path);
    } else {
      add_each_entry(path);  // In a user namespace, an overlay may not uncover what mounts hide.
    }
  }

  void hide(const Path& path) const {
    const Path place = place_of(path);
    struct statfs system{};
    if (statfs(place.c_str(), &system) != 0) return;
    // Only an overlay keeps a removal from the real file.
    const bool is_hidden =
        fs::is_directory(place)
            ? mount("allstep", place.c_str(), "tmpfs", 0, nullptr) == 0
            : system.f_type == OVERLAYFS_SUPER_MAGIC && unlink(place.c_str()) == 0;
    if (!is_hidden) throw Error(concat("cannot hide ", path.string(), ": hide its folder"));
  }

 private:
  std::vector<Path> mounts_right_below(const Path& folder) const {
    std::vector<Path> found;
    for (const Path& point : mounts_) {
      if (is_below(point, folder) && (found.empty() || !is_below(point, found.back()))) {
        found.push_back(point);
      }
    }
    return found;
  }

  bool add_overlay(const Path& folder) {
    const Path upper = memory_ / concat("upper-", ++layers_);
    const Path work = memory_ / concat("work-", layers_);
    fs::create_directory(upper);
    fs::create_directory(work);
    const auto escaped = [](std::string path) {
      for (const char* special : {"\\", ",", ":"}) {
        path = replace_all(path, special, concat('\\', special));
      }
      return path;
    };
    const std::string layers = concat("lowerdir=", escaped(folder), ",upperdir=", escaped(upper),
                                      ",workdir=", escaped(work), ",userxattr");
    return mount("allstep", place_of(folder).c_str(), "overlay", 0, layers.c_str()) == 0;
  }

  void add_read_only(const Path& path) const {
    struct statvfs status{};
    const Path place = place_of(path);
    if (statvfs(path.c_str(), &status) != 0) return;
    if (mount(path.c_str(), place.c_str(), nullptr, MS_BIND, nullptr) != 0) return;
    const unsigned long kept = status.f_flag & (ST_NOSUID | ST_NODEV | ST_NOEXEC);
    if (mount(nullptr, place.c_str(), nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, nullptr)) {
      throw_errno("protect " + path.string());
    }
  }

  void add_each_entry(const Path& folder) {
    if (mount("allstep", place_of(folder).c_str(), "tmpfs", 0, nullptr) != 0) return;
    std::error_code unreadable;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
      const Path place = place_of(entry);
      if (entry.is_symlink(unreadable)) {
        fs::copy_symlink(entry, place, unreadable);
        continue;
      }
      entry.is_directory(unreadable) ? void(fs::create_directory(place))
                                     : void(File::create(place));
      add(entry);
    }
  }

  const std::set<Path> mounts_ = mount_points();
  const Path memory_;
  const Path root_;
  int layers_ = 0;
};

void enter_overlay(const Path& open, const std::vector<Path>& hidden) {
  const Path here = fs::current_path();
  const bool is_unprivileged = enter_mount_namespace();
  fs::create_directory(open / "memory");
  Mirror mirror(open / "memory");
  mirror.add("/");
  mirror.add("/dev/shm");
  // A user's overlay cannot copy the folders of other users that lie above this one.
  if (is_unprivileged) mirror.add(here);
  for (const Path& path : hidden) mirror.hide(fs::weakly_canonical(fs::absolute(path)));
  fs::create_directories(mirror.place_of(open));
  mount_in_place(open, mirror.place_of(open));
  if (chroot(mirror.place_of("/").c_str()) != 0) throw_errno("change the root");
  fs::current_path(here);
}

void forbid_writes(const Path& open) {
  // All that changes a file, as of Landlock's third version.
  constexpr std::uint64_t kWrites =
      ((1 << 15) - 1) &
      ~(LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR);
  const landlock_ruleset_attr handled{.handled_access_fs = kWrites};
  const FileDescriptor rules(
      static_cast<int>(syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0)));
  if (!rules) throw_errno("use Landlock");
  for (const Path& folder : {open, Path("/dev"), Path("/proc")}) {
    const FileDescriptor opened(::open(folder.c_str(), O_PATH | O_CLOEXEC));
    const landlock_path_beneath_attr rule{.allowed_access = kWrites, .parent_fd = opened.get()};
    if (syscall(SYS_landlock_add_rule, rules.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0) != 0) {
      throw_errno("allow writing to " + folder.string());
    }
  }
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      syscall(SYS_landlock_restrict_self, rules.get(), 0) != 0) {
    throw_errno("use Landlock");
  }
}

}  // namespace

Sandbox::Sandbox(Path open) : open_(std::move(open)) {
  for (const Way way : {Way::Overlay, Way::ReadOnly}) {
    way_ = way;
    const pid_t child = fork();
    if (child < 0) throw_errno("start a process");
    if (child == 0) {
      try {
        enter();
      } catch (const std::exception&) {
        _exit(kFailedCode);
      }
      _exit(0);
    }
    if (int status = 0; waitpid(child, &status, 0) == child && status == 0) return;
  }
  way_ = Way::None;
}

void Sandbox::enter(const std::vector<Path>& hidden) const {
  if (way_ == Way::Overlay) enter_overlay(open_, hidden);
  if (way_ == Way::ReadOnly) forbid_writes(open_);
}

}  // namespace allstep::launcher
