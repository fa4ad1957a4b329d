#pragma once

#include <allstep/value.h>

#include <cstdint>
#include <string>

namespace allstep::detail {

/// The same in every process for equal values. It reads tensors, and so waits for their device.
std::uint64_t fingerprint(const Value& value);

/// For messages. A tensor is shown by its type and shape.
std::string show(const Value& value);

}  // namespace allstep::detail
