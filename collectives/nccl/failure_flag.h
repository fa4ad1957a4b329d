#pragma once

#include <atomic>
#include <cstdint>
#include <new>

#include "collectives/communicator.h"
#include "collectives/nccl/gpu.h"

namespace allstep::detail::nccl {

/// Lets work that is already queued learn that a communicator has failed. It lives in pinned host
/// memory, so raising it needs no call to CUDA, which might queue behind the kernel that is stuck.
class FailureFlag {
 public:
  /// Needs a Gpu::Scope.
  explicit FailureFlag(const Gpu& gpu)
      : values_(new (gpu.allocate_pinned(sizeof(Values))) Values) {}

  void raise() {
    values_->as_float = 1;
    values_->as_byte = 1;
  }

  /// Queues a copy to `target`: one Float32 or UInt8 on the device.
  void write(const Gpu& gpu, const Buffer& target, cudaStream_t stream) const {
    const bool wide = target.type == DataType::Float32;
    if (target.count != 1 || (!wide && target.type != DataType::UInt8)) {
      throw Error("a failure flag is one float32 or one byte");
    }
    const void* source = wide ? static_cast<const void*>(&values_->as_float) : &values_->as_byte;
    const Gpu::Scope scope(gpu);
    gpu.check(
        gpu.api().memcpy_async(target.data, source, target.bytes(), cudaMemcpyHostToDevice, stream),
        "copy a flag");
  }

 private:
  struct Values {
    std::atomic<float> as_float = 0;
    std::atomic<std::uint8_t> as_byte = 0;
  };

  Values* values_;
};

}  // namespace allstep::detail::nccl
