#pragma once

#include <cstdint>
#include <vector>

#include "runtime/kernels/readback.h"

namespace allstep::detail {

/// Each tensor is cut into `parts`, or fewer if it is small. The turns go round them.
struct Window {
  std::int64_t turn = 0;
  std::int64_t parts = 1;
};

/// A hash of each of some tensors, which have no gaps. One whose bytes are all zero gets 0.
///
/// A device sends a hash of each short row: the sum of its words times random 64-bit numbers, which
/// misses a change with a chance of 2^-32. The host's hash is another, so compare only what was
/// made on the same kind of device.
class Fingerprints {
 public:
  explicit Fingerprints(const std::vector<at::Tensor>& tensors, Window window = {});

  /// These wait for the device.
  const std::vector<std::uint64_t>& each();
  std::uint64_t of_all();

 private:
  struct Rows {
    std::size_t tensor;
    std::int64_t count;
  };
  struct Chunk {
    std::vector<Rows> rows;
    Readback sums;
  };

  std::vector<std::uint64_t> hashes_;
  std::vector<Chunk> chunks_;
};

}  // namespace allstep::detail
