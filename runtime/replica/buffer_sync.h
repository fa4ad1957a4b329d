#pragma once

#include <allstep/group.h>
#include <allstep/value.h>

#include <map>
#include <string>

// Buffers may be sparse or expanded, and forward may replace or resize them on some ranks only.
namespace allstep::detail {

/// A buffer's type, shape and layout, such as "Float[3, 3], sparse with 4 entries".
std::string describe_buffer(const at::Tensor& buffer);

/// describe_buffer() by name.
using BufferShapes = std::map<std::string, std::string>;
BufferShapes shapes_of(const NamedTensors& buffers);

/// Collective. Gives all ranks the root's buffers. One that is empty, or whose rank had no samples,
/// takes the root's shape too. Any other difference throws on all ranks, naming the buffer.
void sync_buffers(const Group& group, const NamedTensors& buffers, int root, bool had_samples,
                  const Call& call);

/// Collective. Gives all ranks rank 0's values of the buffers that have one shape on all of them.
void broadcast_matching(const Group& group, const NamedTensors& buffers, const Call& call);

}  // namespace allstep::detail
