#pragma once

#include <zlib.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "common/file.h"

// Checksums have no source file, so that only their users link zlib, and the launcher does not.
namespace allstep::detail {

/// CRC-32.
inline std::uint32_t checksum(std::string_view bytes, std::uint32_t so_far = 0) {
  if (bytes.empty()) return so_far;  // zlib takes a null pointer for a request to start over.
  return ::crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

/// A new file, written from start to end, that knows its size and checksum.
class OutputFile {
 public:
  explicit OutputFile(const Path& path) : file_(std::make_shared<File>(File::create(path))) {}
  explicit OutputFile(std::shared_ptr<File> empty) : file_(std::move(empty)) {}

  void write(std::string_view bytes) {
    constexpr std::size_t kCached = std::size_t{1} << 20;  // The checksum finds it in the cache.
    for (std::size_t at = 0; at < bytes.size(); at += kCached) {
      file_->write(bytes.substr(at, kCached));
      crc32_ = checksum(bytes.substr(at, kCached), crc32_);
    }
    bytes_ += bytes.size();
  }

  /// Returns once all is on disk.
  void sync() { file_->sync(); }

  std::uint64_t bytes() const { return bytes_; }
  std::uint32_t crc32() const { return crc32_; }

 private:
  std::shared_ptr<File> file_;
  std::uint64_t bytes_ = 0;
  std::uint32_t crc32_ = 0;
};

/// Has `fill` write an OutputFile beside `path`, which then takes its place.
template <typename Fill>
void replace_file(const Path& path, const Fill& fill) {
  const auto file = std::make_shared<AtomicFile>(path, ".allstep-partial");
  OutputFile output(file);
  fill(output);
  file->commit();
}

}  // namespace allstep::detail
