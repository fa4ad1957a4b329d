#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace allstep::detail {

/// A copy from a device to the host that nobody waits for until it is read.
class Readback {
 public:
  explicit Readback(const at::Tensor& tensor)
      : copy_(tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/true)),
        done_(tensor.device().type()) {
    done_.record(c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device()));
  }

  /// Waits only if the device has not got that far.
  const at::Tensor& get() const {
    if (!done_.query()) done_.synchronize();
    return copy_;
  }

 private:
  at::Tensor copy_;
  c10::Event done_;
};

}  // namespace allstep::detail
