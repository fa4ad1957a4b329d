#include "runtime/reducer/finite_flags.h"

#include <ATen/ops/ne.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <cmath>

namespace allstep::detail {

FiniteFlags::FiniteFlags(const at::Tensor& carrier, bool scattered, int rank, int ranks)
    : slots_(carrier.view({scattered ? ranks : 1, -1}).narrow(1, 0, ranks)),
      received_(slots_[scattered ? rank : 0]),
      alarm_(carrier.new_zeros({ranks})) {
  alarm_[rank].fill_(NAN);
}

void FiniteFlags::write(const std::vector<at::Tensor>& magnitudes) const {
  const at::Tensor largest = magnitudes.size() == 1 ? magnitudes[0] : at::stack(magnitudes).max();
  at::Tensor slots = slots_;
  at::where_out(slots, largest.lt(INFINITY), slots_, alarm_);
}

at::Tensor FiniteFlags::read() const {
  at::Tensor flags = received_.new_empty(received_.sizes(), at::kFloat);
  at::ne_out(flags, received_, received_);
  // A slot may lie in a bucket's padding, which has to stay zero.
  slots_.nan_to_num_(0, INFINITY, -INFINITY);
  return flags;
}

}  // namespace allstep::detail
