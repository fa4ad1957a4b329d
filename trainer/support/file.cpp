#include "trainer/support/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>

namespace allstep::trainer {

namespace fs = std::filesystem;

File::File(Path path, int flags)
    : path_(std::move(path)), fd_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (!fd_) fail((flags & O_CREAT) != 0 ? "write" : "open");
}

File File::open(const Path& path) {
  // O_NONBLOCK: opening a named pipe must not wait for a writer.
  File file(path, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (::fstat(file.descriptor(), &status) != 0) file.fail("read");
  if (S_ISDIR(status.st_mode)) refuse(short_path(path), " is a folder, not a file");
  if (!S_ISREG(status.st_mode)) refuse(short_path(path), " is not a regular file");
  return file;
}

File File::append(const Path& path) { return {path, O_RDWR | O_CREAT | O_APPEND}; }

void File::fail(std::string_view verb) const {
  const std::string reason = std::generic_category().message(errno);
  refuse("cannot ", verb, " ", short_path(path_), ": ", reason);
}

std::int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor(), &status) != 0) fail("read");
  return status.st_size;
}

std::string File::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  std::int64_t done = 0;
  while (done < count) {
    const ssize_t got = ::pread(descriptor(), bytes.data() + done, count - done, offset + done);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) fail("read");
    if (got > 0) done += got;
  }
  bytes.resize(done);
  return bytes;
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail("write");
    if (written > 0) bytes.remove_prefix(written);
  }
}

void File::truncate(std::int64_t size) {
  if (::ftruncate(descriptor(), size) != 0) fail("write");
}

void File::sync() {
  if (::fdatasync(descriptor()) != 0) fail("write");
}

bool File::lock(std::chrono::duration<double> patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (::flock(descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) return true;
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

std::string read_file(const Path& path, std::int64_t limit) {
  const File file = File::open(path);
  const std::int64_t size = file.size();
  if (size > limit) {
    refuse(short_path(path), " has ", counted(size, "byte"), "; the limit is ",
           grouped_number(limit));
  }
  return file.read(0, size);
}

AtomicFile::AtomicFile(Path path)
    : path_(std::move(path)), partial_(File::append(concat(path_.native(), kSuffix))) {
  partial_.truncate(0);
}

AtomicFile::~AtomicFile() { ::unlink(partial_.path().c_str()); }

void AtomicFile::commit() {
  partial_.sync();
  std::error_code error;
  fs::rename(partial_.path(), path_, error);
  if (error) refuse("cannot write ", short_path(path_), ": ", error.message());
}

void write_file(const Path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void make_folder(const Path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) refuse("cannot make the folder ", short_path(path), ": ", error.message());
}

std::vector<fs::directory_entry> list_folder(const Path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    if (name[0] != '.' && name != "__MACOSX" && name != "@eaDir") entries.push_back(*at);
  }
  if (error) refuse("cannot read the folder ", short_path(folder), ": ", error.message());
  std::ranges::sort(entries, {}, [](const auto& entry) -> auto& { return entry.path().native(); });
  return entries;
}

std::vector<Path> list_files(const Path& folder) {
  std::vector<Path> files;
  for (const fs::directory_entry& entry : list_folder(folder)) {
    std::error_code error;
    if (!entry.is_directory(error)) {
      files.push_back(entry.path());
      continue;
    }
    for (Path above = folder; entry.is_symlink(error); above = above.parent_path()) {
      if (fs::equivalent(above, entry.path(), error)) {
        refuse(short_path(entry.path()), " is a link to a folder that holds it");
      }
      if (above == above.parent_path()) break;
    }
    std::ranges::move(list_files(entry.path()), std::back_inserter(files));
  }
  return files;
}

bool is_folder(const Path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

bool is_present(const Path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

std::string short_path(const Path& path) {
  std::error_code error;
  const Path relative = path.lexically_relative(fs::current_path(error));
  const bool below = !error && !relative.empty() && *relative.begin() != "..";
  return (below ? relative : path).string();
}

}  // namespace allstep::trainer
