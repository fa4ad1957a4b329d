#include "common/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <thread>

#include "common/text.h"

namespace allstep::detail {
namespace {

using FailureKind = FileFailure::Kind;

std::error_code last_error() { return {errno, std::generic_category()}; }

/// False if the file has been renamed or deleted since it was opened.
bool has_its_name(const File& file) {
  struct stat held{};
  struct stat named{};
  if (::lstat(file.path().c_str(), &named) != 0) return errno != ENOENT;
  return ::fstat(file.descriptor(), &held) != 0 || held.st_ino == named.st_ino;
}

}  // namespace

void throw_file_error(const FileFailure& failure) {
  const std::string path = failure.path.string();
  const auto cannot = [&](const auto&... action) {
    return concat("cannot ", action..., ": ", failure.cause.message());
  };
  switch (failure.kind) {
    case FailureKind::Create:
      throw Error(cannot("create ", path));
    case FailureKind::Write:
      throw Error(cannot("write ", path));
    case FailureKind::Rename:
      throw Error(cannot("rename ", path, " to ", failure.renamed_to.string()));
    case FailureKind::SyncFolder:
      throw Error(cannot("sync ", path));
    case FailureKind::IsFolder:
    case FailureKind::NotRegular:
      throw Error(path + " is not a regular file");
    case FailureKind::Open:
    case FailureKind::Read:
    case FailureKind::Map:
      break;
  }
  const std::string message = cannot(failure.kind == FailureKind::Open ? "open " : "read ", path);
  if (failure.cause == std::errc::no_such_file_or_directory) throw Error(message);
  throw Unavailable(message);
}

File::File(Path path, int flags, ThrowFileError on_failure)
    : path_(std::move(path)),
      on_failure_(on_failure),
      descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (!descriptor_) fail((flags & O_CREAT) != 0 ? FailureKind::Create : FailureKind::Open);
}

File File::open(const Path& path, ThrowFileError on_failure) {
  // O_NONBLOCK: opening a named pipe must not wait for a writer.
  File file(path, O_RDONLY | O_NONBLOCK, on_failure);
  struct stat status{};
  if (::fstat(file.descriptor(), &status) != 0) file.fail(FailureKind::Read);
  if (S_ISDIR(status.st_mode)) on_failure({FailureKind::IsFolder, path});
  if (!S_ISREG(status.st_mode)) on_failure({FailureKind::NotRegular, path});
  return file;
}

File File::create(const Path& path, ThrowFileError on_failure) {
  return {path, O_WRONLY | O_CREAT | O_TRUNC, on_failure};
}

File File::append(const Path& path, ThrowFileError on_failure) {
  return {path, O_RDWR | O_CREAT | O_APPEND, on_failure};
}

void File::fail(FailureKind kind) const {
  const std::error_code cause = last_error();
  on_failure_({kind, path_, cause});
}

std::int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor(), &status) != 0) fail(FailureKind::Read);
  return status.st_size;
}

std::string File::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  std::int64_t done = 0;
  while (done < count) {
    const ssize_t got = ::pread(descriptor(), bytes.data() + done, count - done, offset + done);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) fail(FailureKind::Read);
    if (got > 0) done += got;
  }
  bytes.resize(done);
  return bytes;
}

void File::write(std::string_view bytes) {
  if (!write_all(descriptor(), bytes)) fail(FailureKind::Write);
}

void File::truncate(std::int64_t size) {
  if (::ftruncate(descriptor(), size) != 0) fail(FailureKind::Write);
}

void File::sync() {
  if (::fsync(descriptor()) != 0) fail(FailureKind::Write);
}

bool File::lock(Seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (::flock(descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) return true;
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

AtomicFile::AtomicFile(Path target, std::string_view suffix, ThrowFileError on_failure)
    : File([&] {
        // Each writer locks a name of its own, and so takes over only what a killed one has left.
        const std::string first_name = concat(target.native(), suffix);
        for (int number = 0;; ++number) {
          File file(number == 0 ? first_name : concat(first_name, '-', number),
                    O_WRONLY | O_CREAT | O_NOFOLLOW, on_failure);
          if (!file.lock({}) || !has_its_name(file)) continue;
          file.truncate(0);
          return file;
        }
      }()),
      target_(std::move(target)) {}

AtomicFile::~AtomicFile() {
  if (!committed_) ::unlink(path().c_str());
}

void AtomicFile::commit() {
  sync();
  rename_path(path(), target_, on_failure_);
  committed_ = true;
  sync_directory(target_.parent_path(), on_failure_);
}

MappedFile::MappedFile(const File& file, Access access) {
  const std::size_t size = file.size();
  if (size == 0) return;
  const bool read_only = access == Access::ReadOnly;
  void* data = ::mmap(nullptr, size, read_only ? PROT_READ : PROT_READ | PROT_WRITE,
                      read_only ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE, file.descriptor(), 0);
  if (data == MAP_FAILED) file.fail(FailureKind::Map);
  data_ = static_cast<char*>(data);
  size_ = size;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

void MappedFile::drop_pages() const {
  if (data_ != nullptr) ::madvise(data_, size_, MADV_DONTNEED);
}

void sync_directory(const Path& directory, ThrowFileError on_failure) {
  const FileDescriptor file(
      ::open(directory.empty() ? "." : directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems cannot sync a directory, and say so with EINVAL.
  if (file && (::fsync(file.get()) == 0 || errno == EINVAL)) return;
  const std::error_code cause = last_error();
  on_failure({FailureKind::SyncFolder, directory, cause});
}

void rename_path(const Path& from, const Path& to, ThrowFileError on_failure) {
  if (std::rename(from.c_str(), to.c_str()) == 0) return;
  const std::error_code cause = last_error();
  on_failure({FailureKind::Rename, from, cause, to});
}

std::optional<std::string> try_read_file(const Path& path, std::size_t limit) {
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  return read_all(file.get(), limit);
}

}  // namespace allstep::detail
