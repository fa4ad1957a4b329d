#include "runtime/checkpoint/formats/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <cstdio>

#include "common/text.h"

namespace allstep::detail {

namespace fs = std::filesystem;

std::uint32_t checksum(std::string_view bytes, std::uint32_t so_far) {
  if (bytes.empty()) return so_far;  // zlib takes a null pointer for a request to start over.
  return ::crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)),
      file_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (!file_) throw_errno("create " + path_.string());
}

void OutputFile::write(std::string_view bytes) {
  constexpr std::size_t kCached = std::size_t{1} << 20;  // So that both passes read it once.
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_.get(), bytes.data(), std::min(bytes.size(), kCached));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw_errno("write " + path_.string());
    crc32_ = checksum(bytes.substr(0, written), crc32_);
    bytes_ += written;
    bytes.remove_prefix(written);
  }
}

void OutputFile::sync() {
  if (::fsync(file_.get()) != 0) throw_errno("write " + path_.string());
}

void sync_directory(const fs::path& directory) {
  const FileDescriptor file(
      ::open(directory.empty() ? "." : directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems cannot sync a directory, and say so with EINVAL.
  if (!file || (::fsync(file.get()) != 0 && errno != EINVAL)) {
    throw_errno("sync " + directory.string());
  }
}

void rename_path(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) {
    throw_errno(concat("rename ", from.string(), " to ", to.string()));
  }
}

void replace_file(const fs::path& path, const std::function<void(OutputFile&)>& fill) {
  const fs::path partial = path.string() + ".partial";
  OutputFile file(partial);
  try {
    fill(file);
    file.sync();
    rename_path(partial, path);
  } catch (...) {
    ::unlink(partial.c_str());
    throw;
  }
  sync_directory(path.parent_path());
}

MappedFile::MappedFile(const fs::path& path) {
  const auto fail = [&](const char* action) {
    const std::error_code error(errno, std::generic_category());
    const std::string message =
        concat("cannot ", action, ' ', path.string(), ": ", error.message());
    if (error == std::errc::no_such_file_or_directory) throw Error(message);
    throw Unavailable(message);
  };
  // Without O_NONBLOCK, opening a pipe would wait for ever.
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) fail("open");
  if (!S_ISREG(status.st_mode)) throw Error(path.string() + " is not a regular file");
  if (status.st_size == 0) return;
  void* data = ::mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                      file.get(), 0);
  if (data == MAP_FAILED) fail("read");
  data_ = static_cast<char*>(data);
  size_ = status.st_size;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

}  // namespace allstep::detail
