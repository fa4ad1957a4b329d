#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/file_descriptor.h"
#include "trainer/support/text.h"

namespace allstep::trainer {

/// An open file. Every failure is an InputError that names the path and the system's reason.
class File {
 public:
  /// A regular file, for reading.
  static File open(const Path& path);
  /// For reading and appending; made if it is absent.
  static File append(const Path& path);

  const Path& path() const { return path_; }
  int descriptor() const { return fd_.get(); }
  std::int64_t size() const;

  /// Fewer bytes only at the end of the file.
  std::string read(std::int64_t offset, std::int64_t count) const;
  void write(std::string_view bytes);
  void truncate(std::int64_t size);
  void sync();

  /// Takes an exclusive lock that ends with this object or its process. False if another holder
  /// outlasts `patience`. Where the file system has no locks, it succeeds.
  bool lock(std::chrono::duration<double> patience);

 private:
  File(Path path, int flags);
  [[noreturn]] void fail(std::string_view verb) const;

  Path path_;
  detail::FileDescriptor fd_;
};

/// A whole file; one of more than `limit` bytes is refused unread.
std::string read_file(const Path& path, std::int64_t limit);

/// A file that appears under its name complete or not at all.
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes) { partial_.write(bytes); }
  void commit();

  /// Ends the name of the file until it is committed.
  static constexpr std::string_view kSuffix = ".allstep-partial";

 private:
  Path path_;
  File partial_;
};

void write_file(const Path& path, std::string_view bytes);
void make_folder(const Path& path);

/// What a folder holds, sorted by name, without what desktops and archivers leave there.
std::vector<std::filesystem::directory_entry> list_folder(const Path& folder);
/// The files in a folder and in those below it, likewise.
std::vector<Path> list_files(const Path& folder);
/// False, too, if the path cannot be looked at.
bool is_folder(const Path& path);
bool is_present(const Path& path);

/// Relative to the working directory if it lies below it, as people would type it.
std::string short_path(const Path& path);

}  // namespace allstep::trainer
