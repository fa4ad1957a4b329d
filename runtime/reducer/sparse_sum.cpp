#include "runtime/reducer/sparse_sum.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "runtime/comm/comm.h"

namespace allstep::detail {
namespace {

/// Indices and values start at a multiple of this in a rank's message.
constexpr std::int64_t kFieldAlignment = sizeof(std::int64_t);

/// Where a tensor lies in a rank's message.
struct MessageField {
  /// Takes the next bytes of a message that is `length` long so far.
  MessageField(at::ScalarType type, std::vector<std::int64_t> sizes, std::int64_t& length)
      : type(type),
        sizes(std::move(sizes)),
        begin(length),
        bytes(c10::multiply_integers(this->sizes) *
              static_cast<std::int64_t>(c10::elementSize(type))) {
    length += (bytes + kFieldAlignment - 1) / kFieldAlignment * kFieldAlignment;
  }

  at::Tensor in(const at::Tensor& message) const {
    return message.narrow(0, begin, bytes).view(type).view(sizes);
  }

  at::ScalarType type;
  std::vector<std::int64_t> sizes;
  std::int64_t begin;
  std::int64_t bytes;
};

struct EntryFields {
  MessageField indices;
  MessageField values;
};

EntryFields place_entries(const SparsePart& part, int rank, std::int64_t& length) {
  std::vector<std::int64_t> sizes(part.shape->sizes.begin() + part.sparse_dims,
                                  part.shape->sizes.end());
  sizes.insert(sizes.begin(), part.entries[rank]);
  return {{at::kLong, {part.sparse_dims, part.entries[rank]}, length},
          {part.shape->type, std::move(sizes), length}};
}

// CUDA adds the repeated indices of an uncoalesced tensor to a weight in any order, which would
// make the ranks differ.
at::Tensor sum_entries(const std::vector<at::Tensor>& indices,
                       const std::vector<at::Tensor>& values, at::IntArrayRef sizes) {
  return at::_sparse_coo_tensor_unsafe(at::cat(indices, 1), at::cat(values), sizes,
                                       values[0].options().layout(at::kSparse))
      .coalesce();
}

}  // namespace

at::Tensor sum_sparse(const std::vector<at::Tensor>& tensors) {
  if (tensors.size() == 1) return tensors[0].coalesce();
  std::vector<at::Tensor> indices;
  std::vector<at::Tensor> values;
  for (const at::Tensor& tensor : tensors) {
    indices.push_back(tensor._indices());
    values.push_back(tensor._values());
  }
  return sum_entries(indices, values, tensors[0].sizes());
}

std::vector<at::Tensor> all_reduce_sparse(const Group& group, const std::vector<SparsePart>& parts,
                                          const Call& call) {
  std::vector<std::vector<EntryFields>> fields(group.size());
  std::int64_t longest = kFieldAlignment;
  for (int rank = 0; rank < group.size(); ++rank) {
    std::int64_t length = 0;
    for (const SparsePart& part : parts) fields[rank].push_back(place_entries(part, rank, length));
    longest = std::max(longest, length);
  }
  const at::Tensor own = at::zeros({longest}, at::dtype(at::kByte).device(group.device()));
  for (std::size_t place = 0; place < parts.size(); ++place) {
    if (!parts[place].own.defined()) continue;
    fields[group.rank()][place].indices.in(own).copy_(parts[place].own._indices());
    fields[group.rank()][place].values.in(own).copy_(parts[place].own._values());
  }
  const std::vector<at::Tensor> messages = group.all_gather(own, call).unbind();

  std::vector<at::Tensor> sums;
  for (std::size_t place = 0; place < parts.size(); ++place) {
    std::vector<at::Tensor> indices;
    std::vector<at::Tensor> values;
    for (int rank = 0; rank < group.size(); ++rank) {
      indices.push_back(fields[rank][place].indices.in(messages[rank]));
      values.push_back(fields[rank][place].values.in(messages[rank]));
    }
    sums.push_back(sum_entries(indices, values, parts[place].shape->sizes));
  }
  // An aborted gather leaves indices that point anywhere, and coalescing has waited for the gather.
  group.state().throw_if_failed();
  return sums;
}

}  // namespace allstep::detail
