#pragma once

#include <cstddef>
#include <cstdint>

#include "common/file_descriptor.h"

namespace allstep::detail::shm {

/// A mapping of one memory file that has an equal part for each rank.
///
/// The file is a memfd: it has no name to leave behind, and the size of /dev/shm does not limit it.
class Segment {
 public:
  static FileDescriptor create_file(std::size_t part_bytes, int ranks);

  /// Maps the file, and reserves this rank's part so that touching it cannot fail later.
  Segment(const FileDescriptor& file, std::size_t part_bytes, int rank, int ranks);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::byte* part(int rank) const { return base_ + rank * stride_; }
  bool part_holds(int rank, const void* data, std::size_t bytes) const;

 private:
  std::size_t stride_;
  std::size_t bytes_;
  std::byte* base_ = nullptr;
};

}  // namespace allstep::detail::shm
