#include <ATen/autocast_mode.h>
#include <allstep/autocast.h>
#include <allstep/error.h>

#include "common/text.h"

namespace allstep {

Autocast::Autocast(c10::Device device, c10::ScalarType dtype)
    : device_(device.type()),
      was_enabled_(at::autocast::is_autocast_enabled(device_)),
      previous_dtype_(at::autocast::get_autocast_dtype(device_)) {
  if (dtype != at::kBFloat16 && dtype != at::kHalf) {
    throw Error(detail::concat("autocast is for BFloat16 or Half, not ", dtype));
  }
  at::autocast::set_autocast_enabled(device_, true);
  at::autocast::set_autocast_dtype(device_, dtype);
  at::autocast::increment_nesting();
}

Autocast::~Autocast() {
  // The cache holds converted weights, which the next optimizer step makes stale.
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, previous_dtype_);
}

}  // namespace allstep
