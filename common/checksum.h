#pragma once

#include <fcntl.h>
#include <libdeflate.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "common/file.h"

// Checksums have no source file, so that only their users link libdeflate, and the launcher does
// not.
namespace allstep::detail {

/// zlib's CRC-32, which libdeflate computes several times as fast.
inline std::uint32_t checksum(std::string_view bytes, std::uint32_t so_far = 0) {
  if (bytes.empty()) return so_far;  // A null pointer would ask to start over.
  return ::libdeflate_crc32(so_far, bytes.data(), bytes.size());
}

/// A new file, written from start to end, that knows its size and checksum.
class OutputFile {
 public:
  explicit OutputFile(const Path& path) : file_(std::make_shared<File>(File::create(path))) {}
  explicit OutputFile(std::shared_ptr<File> empty) : file_(std::move(empty)) {}

  void write(std::string_view bytes) {
    constexpr std::size_t kCached = std::size_t{1} << 20;  // The checksum finds it in the cache.
    for (std::size_t at = 0; at < bytes.size(); at += kCached) {
      const std::string_view piece = bytes.substr(at, kCached);
      file_->write(piece);
      crc32_ = checksum(piece, crc32_);
      bytes_ += piece.size();
      keep_disk_busy();
    }
  }

  /// Returns once all is on disk.
  void sync() { file_->sync(); }

  std::uint64_t bytes() const { return bytes_; }
  std::uint32_t crc32() const { return crc32_; }

 private:
  /// Has the disk take what is written while more is added, or sync() would begin with all of it.
  /// This is only a hint: sync() reports what has failed.
  void keep_disk_busy() {
    constexpr std::uint64_t kStretch = std::uint64_t{8} << 20;
    if (bytes_ < sent_to_disk_ + kStretch) return;
    ::sync_file_range(file_->descriptor(), static_cast<off_t>(sent_to_disk_), kStretch,
                      SYNC_FILE_RANGE_WRITE);
    sent_to_disk_ += kStretch;
  }

  std::shared_ptr<File> file_;
  std::uint64_t bytes_ = 0;
  std::uint64_t sent_to_disk_ = 0;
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
