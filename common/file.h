#pragma once

#include <allstep/error.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include "common/file_descriptor.h"
#include "common/seconds.h"

namespace allstep::detail {

using Path = std::filesystem::path;

/// What went wrong with a file.
struct FileFailure {
  enum class Kind { Open, Create, Read, Map, Write, Rename, SyncFolder, IsFolder, NotRegular };

  Kind kind;
  Path path;
  std::error_code cause;
  Path renamed_to;
};

/// Throws the error of the file's owner, in the owner's words.
using ThrowFileError = void (*)(const FileFailure&);

/// Throws an Error that names the file and the cause.
[[noreturn]] void throw_file_error(const FileFailure& failure);

/// The system will not read a file that may well be sound, as for lack of permission or memory.
class Unavailable : public Error {
 public:
  using Error::Error;
};

/// An open file.
class File {
 public:
  /// A regular file, for reading.
  static File open(const Path& path, ThrowFileError on_failure = throw_file_error);
  /// An empty file, for writing.
  static File create(const Path& path, ThrowFileError on_failure = throw_file_error);
  /// Opens a file for reading and appending, and makes it if it is absent.
  static File append(const Path& path, ThrowFileError on_failure = throw_file_error);

  const Path& path() const { return path_; }
  int descriptor() const { return descriptor_.get(); }
  std::int64_t size() const;

  /// Returns fewer than `count` bytes only at the end of the file.
  std::string read(std::int64_t offset, std::int64_t count) const;
  void write(std::string_view bytes);
  void truncate(std::int64_t size);
  /// Returns once all is on disk.
  void sync();

  /// Takes an exclusive lock that ends with this object or its process. False if another holder
  /// outlasts `patience`. Where the file system has no locks, it succeeds.
  bool lock(Seconds patience);

 private:
  friend class AtomicFile;
  friend class MappedFile;

  File(Path path, int flags, ThrowFileError on_failure);
  void fail(FileFailure::Kind kind) const;

  Path path_;
  ThrowFileError on_failure_;
  FileDescriptor descriptor_;
};

/// A file that appears under its name complete or not at all, even after a crash.
class AtomicFile : public File {
 public:
  /// Until the file is committed, its name ends in `suffix`.
  AtomicFile(Path target, std::string_view suffix, ThrowFileError on_failure = throw_file_error);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void commit();

 private:
  Path target_;
  bool committed_ = false;
};

/// A regular file in memory.
class MappedFile {
 public:
  enum class Access {
    ReadOnly,
    /// Writing to the memory does not change the file.
    CopyOnWrite,
  };

  explicit MappedFile(const Path& path) : MappedFile(File::open(path), Access::CopyOnWrite) {}
  MappedFile(const File& file, Access access);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  char* data() const { return data_; }
  std::string_view bytes() const { return {data_, size_}; }

  /// Gives back the memory of what has been read. It is read again if it is used, without any
  /// changes that were made to it.
  void drop_pages() const;

 private:
  char* data_ = nullptr;
  std::size_t size_ = 0;
};

/// Returns once the directory's entries are on disk.
void sync_directory(const Path& directory, ThrowFileError on_failure = throw_file_error);
void rename_path(const Path& from, const Path& to, ThrowFileError on_failure = throw_file_error);

/// At most the first `limit` bytes of anything that can be read, such as a pipe or what /proc
/// holds. Nothing if it cannot be opened.
std::optional<std::string> try_read_file(const Path& path, std::size_t limit = 1 << 16);

}  // namespace allstep::detail
