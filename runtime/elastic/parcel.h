#pragma once

#include <allstep/group.h>
#include <allstep/value.h>

#include <string>
#include <string_view>

// Values that hold a job's state, on their way between ranks. Unlike in broadcast(), a sparse
// tensor stays sparse, and a large one is sent from where it lies.
namespace allstep::detail {

std::string to_bytes(const Value& value);
Value from_bytes(std::string_view bytes);

/// Collective. The root's value, with its tensors on the CPU. The root gets its own back.
Value send_parcel(const Group& group, const Value& value, int root, const Call& call);

/// The same value with a copy of each tensor, where it was or on the CPU.
Value cloned(const Value& value, bool to_cpu);

}  // namespace allstep::detail
