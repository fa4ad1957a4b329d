#pragma once

#include <allstep/group.h>
#include <allstep/value.h>

#include <map>
#include <optional>

namespace allstep {

/// What to do with tensors that differ in more than their batch dimension.
enum class Ragged : std::uint8_t {
  Refuse,
  Pad,   ///< One tensor, as large as the largest.
  Keep,  ///< A List with one tensor per sample, without the batch dimension.
};

struct GatherOptions {
  /// The rank that gets the result, while the others get nothing. Unset: all ranks get it.
  std::optional<int> to;
  /// The batch dimension of tensors.
  std::int64_t dim = 0;
  /// Other batch dimensions by key path, such as "state" or "state/0". The longest match counts.
  std::map<std::string, std::int64_t> dims;
  Ragged ragged = Ragged::Refuse;
  double padding = 0;
  /// The data-set indices of this rank's samples. If given, samples come out sorted by index.
  std::optional<std::vector<std::int64_t>> indices;
};

/// Collective. Joins the ranks' values into what one process would have got on all their samples.
///
/// Tensors are concatenated along their batch dimension, and lists end to end. Tuples and dicts are
/// joined field by field. Numbers and strings become a List, and 0-dimensional tensors a vector,
/// with one entry per rank. A rank that passes nothing is left out. Tensors come back on the CPU.
Value gather(const Group& group, const Value& value, const GatherOptions& options = {},
             const Call& call = {});

/// Collective. Every rank's value as it is, in rank order.
std::vector<Value> gather_each(const Group& group, const Value& value, const Call& call = {});

/// Collective. The root's value.
Value broadcast(const Group& group, const Value& value, int root = 0, const Call& call = {});

struct GatheredRows {
  at::Tensor rows;      ///< All ranks' rows, in rank order.
  std::int64_t offset;  ///< Where this rank's begin.
};

/// Collective, in forward and in backward. Concatenates any number of rows per rank, and sends each
/// row's gradient back to the rank it came from. For contrastive losses.
GatheredRows gather_with_grad(const Group& group, const at::Tensor& rows, const Call& call = {});

}  // namespace allstep
