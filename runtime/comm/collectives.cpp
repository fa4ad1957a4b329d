// Group's collectives on tensors.

#include <allstep/group.h>

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "common/text.h"
#include "runtime/comm/answers.h"
#include "runtime/comm/comm.h"
#include "runtime/comm/tensor_buffer.h"

namespace allstep {
namespace detail {
namespace {

void require_usable(const Comm& group, const at::Tensor& tensor, const Call& call) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    throw Error(concat("the collective at ", call.place(), " needs a dense tensor"));
  }
  if (tensor.device() != group.connection.device && !tensor.is_cpu()) {
    throw Error(concat("the tensor of the collective at ", call.place(), " is on ", tensor.device(),
                       ", but rank ", group.host().members().id(), " uses ",
                       group.connection.device));
  }
  group.refuse_capture(call);
}

/// Whether two elements lie at one address, as after expand() or unfold().
bool elements_share_memory(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return false;
  std::vector<std::pair<std::int64_t, std::int64_t>> steps;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) steps.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::ranges::sort(steps);
  std::int64_t span = 1;
  bool nested = true;
  for (const auto& [stride, size] : steps) {
    nested = nested && stride >= span;
    span += stride * (size - 1);
  }
  if (nested) return false;
  if (span < tensor.numel()) return true;

  // Dimensions that interleave may still miss each other.
  std::vector<std::int64_t> offsets{0};
  for (const auto& [stride, size] : steps) {
    const auto block = std::ssize(offsets);
    for (std::int64_t index = block; index < block * size; ++index) {
      offsets.push_back(offsets[index - block] + stride);
    }
  }
  std::ranges::sort(offsets);
  return std::ranges::adjacent_find(offsets) != offsets.end();
}

std::string overlap_message(const char* operation, const at::Tensor& tensor, const Call& call) {
  return concat(operation, " at ", call.place(),
                " cannot store its result in a tensor whose elements share memory (sizes ",
                tensor.sizes(), ", strides ", tensor.strides(),
                "): pass its contiguous(), and read the result there");
}

/// Runs `start(communicator, buffer)` on the communicator that serves the tensor's device.
template <typename Start>
void run_on(Comm& group, const at::Tensor& plain, const Start& start) {
  if (plain.device() == group.connection.device) {
    group.join(start(group.tensors(), buffer_of(plain, {group.stream_sync().current_stream()})));
  } else {
    group.wait(start(group.host(), buffer_of(plain)));
  }
}

/// A device goes on after an abort, and the program may read the result before it hears of the
/// failure. It then reads NaN, not a plausible number. Inside a model the step's own found_inf
/// serves.
void spoil_if_void(const Comm& group, const at::Tensor& result, const Call& call) {
  if (call.in_model || result.device() != group.connection.device || !result.is_floating_point() ||
      !data_type_of(result.scalar_type())) {
    return;
  }
  const at::Tensor failed = group.failure_flag(at::kBool);
  if (failed.defined()) result.masked_fill_(failed, std::numeric_limits<double>::quiet_NaN());
}

/// Works if the elements that share memory have received the same value.
void store_in_overlapping(const at::Tensor& target, const at::Tensor& plain, const Call& call) {
  at::Tensor to = target;
  at::Tensor from = plain;
  for (std::int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) != 0) continue;
    to = to.narrow(dim, 0, 1);
    from = from.narrow(dim, 0, 1);
  }
  to.copy_(from);
  const auto bytes = [](const at::Tensor& of) { return of.view(-1).view(at::kByte); };
  if (!bytes(target.resolve_conj().resolve_neg().contiguous()).equal(bytes(plain)))
    throw Error(overlap_message("broadcast", target, call));
}

}  // namespace
}  // namespace detail

void Group::all_reduce(const at::Tensor& tensor, ReduceOp op, const Call& call) const {
  detail::require_usable(*state_, tensor, call);
  if (!detail::data_type_of(tensor.scalar_type())) {
    throw Error(detail::concat("all_reduce at ", call.place(), " cannot reduce ",
                               tensor.scalar_type(), " tensors: convert them first"));
  }
  if (detail::elements_share_memory(tensor))
    throw Error(detail::overlap_message("all_reduce", tensor, call));
  const detail::Answers::Question question(*state_, "all_reduce", call);
  const at::Tensor target = tensor.detach();
  const at::Tensor plain = detail::plain_form(state_->tensors(), target);
  detail::run_on(*state_, plain, [&](detail::Communicator& communicator, detail::Buffer buffer) {
    return communicator.all_reduce(std::move(buffer), op, call);
  });
  detail::spoil_if_void(*state_, plain, call);
  question.settle_in_place(plain, /*is_sum=*/op == ReduceOp::Sum);
  if (!plain.is_same(target)) target.copy_(plain);
}

void Group::broadcast(const at::Tensor& tensor, int root, const Call& call) const {
  detail::require_usable(*state_, tensor, call);
  const detail::Answers::Question question(*state_, "broadcast", call);
  const at::Tensor target = tensor.detach();
  const at::Tensor plain = detail::plain_form(state_->tensors(), target);
  detail::run_on(*state_, plain, [&](detail::Communicator& communicator, detail::Buffer buffer) {
    return communicator.broadcast(std::move(buffer), question.root(root), call);
  });
  question.settle_in_place(plain);
  if (rank() == root && !joining()) return;
  detail::spoil_if_void(*state_, plain, call);
  if (detail::elements_share_memory(target))
    return detail::store_in_overlapping(target, plain, call);
  if (!plain.is_same(target)) target.copy_(plain);
}

at::Tensor Group::all_gather(const at::Tensor& tensor, const Call& call) const {
  detail::require_usable(*state_, tensor, call);
  const detail::Answers::Question question(*state_, "all_gather", call);
  std::vector<std::int64_t> shape = tensor.sizes().vec();
  shape.insert(shape.begin(), size());
  at::Tensor all = tensor.new_empty(shape);
  all[rank()].copy_(tensor.detach());
  detail::run_on(*state_, all, [&](detail::Communicator& communicator, detail::Buffer buffer) {
    return communicator.all_gather(std::move(buffer), call);
  });
  detail::spoil_if_void(*state_, all, call);
  return question.settle_stacked(all);
}

}  // namespace allstep
