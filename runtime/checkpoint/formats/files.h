#pragma once

#include <allstep/error.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

#include "common/file_descriptor.h"

// Files that are whole after a crash. Errors name the file and the cause.
namespace allstep::detail {

std::uint32_t checksum(std::string_view bytes, std::uint32_t so_far = 0);

/// A new file, written from start to end.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);

  void write(std::string_view bytes);
  /// Returns once all is on disk.
  void sync();

  std::uint64_t bytes() const { return bytes_; }
  std::uint32_t crc32() const { return crc32_; }

 private:
  std::filesystem::path path_;
  FileDescriptor file_;
  std::uint64_t bytes_ = 0;
  std::uint32_t crc32_ = 0;
};

/// Makes the directory's entries last.
void sync_directory(const std::filesystem::path& directory);
void rename_path(const std::filesystem::path& from, const std::filesystem::path& to);

/// Has `fill` write a file beside `path`, which then takes its place.
void replace_file(const std::filesystem::path& path, const std::function<void(OutputFile&)>& fill);

/// The system will not read a file that may well be sound, as for lack of permission or memory.
class Unavailable : public Error {
 public:
  using Error::Error;
};

/// A regular file in memory. Writing to that does not change the file.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  char* data() const { return data_; }
  std::string_view bytes() const { return {data_, size_}; }

 private:
  char* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace allstep::detail
