#pragma once

#include <allstep/replica.h>

#include <optional>

namespace allstep::detail {

/// Whether a fingerprint can be taken of the buffer.
bool can_be_compared(const at::Tensor& buffer);

/// One look at whether forward has left the same buffers on all ranks that had samples. If it has
/// not, a buffer depends on the share, and no rank's value is the one that one process would have.
class BufferCheck {
 public:
  /// Has no say.
  BufferCheck() = default;
  /// Waits for the device if there are any buffers.
  explicit BufferCheck(const NamedTensors& buffers);

  std::optional<std::uint64_t> digest() const;
  /// Collective, if the digests differ. Throws on all ranks, unless the buffers that differ have
  /// other shapes too, as caches do.
  void verify(const Group& group, const Call& call) const;

 private:
  Value fingerprints_;
};

}  // namespace allstep::detail
