#include "python/core/torch_transfers.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <string>
#include <utility>

#include "common/text.h"
#include "runtime/api/internal.h"

namespace allstep::python::transfers {
namespace {

using detail::concat;
using TorchOp = c10d::ReduceOp;

/// The tensor without its history, once it is known to be dense and on the transfer's device.
at::Tensor checked(const Transfer& transfer, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided)
    refuse(transfer, concat("has no ", tensor.layout(), " form"));
  if (tensor.device() != transfer.device) {
    refuse(transfer, concat("has tensors on both ", transfer.device, " and ", tensor.device()));
  }
  return tensor.detach();
}

at::Tensor checked(const Transfer& transfer, const at::Tensor& tensor, at::ScalarType type,
                   std::int64_t count) {
  if (tensor.scalar_type() != type || tensor.numel() != count) {
    refuse(transfer, concat("needs a tensor of ", count, ' ', type, " elements, not of ",
                            tensor.numel(), ' ', tensor.scalar_type()));
  }
  return checked(transfer, tensor);
}

/// One tensor for each rank, all of one type. Returns the size of the largest.
std::int64_t check_list(const Transfer& transfer, const Tensors& list, at::ScalarType type) {
  if (std::ssize(list) != transfer.group.size()) {
    refuse(transfer,
           concat("needs a list of ", transfer.group.size(), " tensors, not ", list.size()));
  }
  std::int64_t most = 0;
  for (const at::Tensor& tensor : list) {
    most = std::max(most, checked(transfer, tensor, type, tensor.numel()).numel());
  }
  return most;
}

/// The beginning of a rank's row of `rows`, in the shape of `like`.
at::Tensor row(const at::Tensor& rows, int rank, const at::Tensor& like) {
  return rows[rank].narrow(0, 0, like.numel()).view(like.sizes());
}

detail::Buffer buffer(const Transfer& transfer, const at::Tensor& tensor) {
  const at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor) : tensor;
  if (transfer.device.is_cpu()) return detail::buffer_of(real);
  return detail::buffer_of(real, {transfer.group.state().stream_sync().current_stream()});
}

/// Whether the communicator can use `part`, where it lies, as this rank's part of `whole`.
bool serves_as_part(const Transfer& transfer, const at::Tensor& part, const at::Tensor& whole) {
  if (!transfer.communicator->is_on_device() || !detail::is_plain(*transfer.communicator, part) ||
      !detail::is_plain(*transfer.communicator, whole) ||
      part.numel() * transfer.group.size() != whole.numel()) {
    return false;
  }
  const auto* const own = static_cast<const std::byte*>(part.const_data_ptr());
  const auto* const all = static_cast<const std::byte*>(whole.const_data_ptr());
  return own == all + transfer.group.rank() * part.nbytes() || own + part.nbytes() <= all ||
         own >= all + whole.nbytes();
}

detail::Buffer buffer(const Transfer& transfer, const at::Tensor& whole, const at::Tensor& part) {
  detail::Buffer both = buffer(transfer, whole);
  both.own_part = part.data_ptr();
  both.owner =
      std::make_shared<std::pair<c10::Storage, c10::Storage>>(whole.storage(), part.storage());
  return both;
}

void copy_later(Transfer& transfer, const at::Tensor& target, const at::Tensor& source) {
  if (!target.is_same(source)) transfer.epilogue.emplace_back([=] { target.copy_(source); });
}

void gather_rows(Transfer& transfer, const at::Tensor& rows, const at::Tensor& own,
                 const Call& call) {
  const bool direct = serves_as_part(transfer, own, rows);
  if (!direct) {
    const at::Tensor place = row(rows, transfer.group.rank(), own);
    if (place.const_data_ptr() != own.const_data_ptr()) place.copy_(own);
  }
  transfer.received.push_back(rows);
  transfer.parts.push_back(transfer.communicator->all_gather(
      direct ? buffer(transfer, rows, own) : buffer(transfer, rows), call));
}

/// One of torch's reductions, as one of a communicator's with a step before or after. For those
/// that communicators lack, each rank gathers all operands and folds them in rank order.
class Reduction {
 public:
  Reduction(const Transfer& transfer, const TorchOp& op, at::ScalarType type)
      : op_(op), wire_(type) {
    constexpr std::array kNames{"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
    const std::string name = op.op_ < kNames.size() ? kNames.at(op.op_) : "UNUSED";
    const auto is = [&](auto... kinds) { return ((op.op_ == kinds) || ...); };
    const bool is_integral = c10::isIntegralType(type, /*includeBool=*/true);
    bool served = is(TorchOp::SUM, TorchOp::AVG, TorchOp::PRODUCT) ||
                  (is(TorchOp::MIN, TorchOp::MAX) && !c10::isComplexType(type)) ||
                  (is(TorchOp::BAND, TorchOp::BOR, TorchOp::BXOR) && is_integral) ||
                  (is(TorchOp::PREMUL_SUM) && !is_integral);
    folds_ = is(TorchOp::PRODUCT, TorchOp::BAND, TorchOp::BOR, TorchOp::BXOR);
    if (is(TorchOp::MIN)) native_ = ReduceOp::Min;
    if (is(TorchOp::MAX)) native_ = ReduceOp::Max;
    if (type == at::kBool) {
      wire_ = at::kByte;
      if (is(TorchOp::SUM)) native_ = ReduceOp::Max;
      if (is(TorchOp::AVG)) served = false;
    }
    if (type == at::kShort) wire_ = at::kInt;
    // The sum may overflow where the mean does not.
    if (is(TorchOp::AVG) && type == at::kHalf) wire_ = at::kFloat;
    if (is(TorchOp::AVG) && c10::isIntegralType(type, /*includeBool=*/false)) wire_ = at::kLong;
    if (!served || !detail::data_type_of(c10::toRealValueType(wire_))) {
      refuse(transfer, concat("has no ReduceOp.", name, " for ", type, " tensors"));
    }
    // NCCL multiplies by one over the ranks, rounded to the type, which is exact for a power of
    // two. It would flush small float16 values.
    const auto ranks = static_cast<unsigned>(transfer.group.size());
    averages_ = is(TorchOp::AVG) && transfer.communicator->is_on_device() && ranks > 1 &&
                std::has_single_bit(ranks) && c10::isFloatingType(type) && wire_ == type;
    divides_ = is(TorchOp::AVG) && ranks > 1 && !averages_;
    call_ = transfer.call.as(concat(transfer.call.label, ' ', name));
  }

  at::ScalarType wire() const { return wire_; }
  bool changes_addends() const { return op_.op_ == TorchOp::PREMUL_SUM || folds_; }

  void prepare(const at::Tensor& addend) const {
    if (op_.op_ != TorchOp::PREMUL_SUM) return;
    const auto& factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement&>(*op_.supplement_);
    if (factor.tensor_factor.defined()) {
      addend.mul_(factor.tensor_factor.squeeze());
    } else {
      addend.mul_(factor.double_factor);
    }
  }

  void all_reduce(Transfer& transfer, const at::Tensor& tensor) const {
    if (folds_) return fold(transfer, tensor);
    detail::Buffer addends = buffer(transfer, tensor);
    addends.averaged = averages_;
    transfer.parts.push_back(transfer.communicator->all_reduce(std::move(addends), native_, call_));
  }

  void reduce_scatter(Transfer& transfer, const at::Tensor& rows) const {
    folds_ ? fold(transfer, rows) : reduce_scatter(transfer, buffer(transfer, rows));
  }

  void reduce_scatter(Transfer& transfer, detail::Buffer addends) const {
    addends.averaged = averages_;
    transfer.parts.push_back(
        transfer.communicator->reduce_scatter(std::move(addends), native_, call_));
  }

  void deliver(Transfer& transfer, const at::Tensor& target, const at::Tensor& reduced) const {
    transfer.received.push_back(reduced);
    if (divides_) {
      transfer.epilogue.emplace_back([reduced, ranks = transfer.group.size()] {
        reduced.scalar_type() == at::kLong ? reduced.div_(ranks, "trunc") : reduced.div_(ranks);
      });
    }
    copy_later(transfer, target, reduced);
  }

 private:
  void fold(Transfer& transfer, const at::Tensor& tensor) const {
    const at::Tensor rows = tensor.new_empty({transfer.group.size(), tensor.numel()});
    gather_rows(transfer, rows, tensor, call_);
    transfer.received.push_back(tensor);
    transfer.epilogue.emplace_back([rows, result = tensor.view(-1), kind = op_.op_] {
      result.copy_(rows[0]);
      for (std::int64_t rank = 1; rank < rows.size(0); ++rank) {
        if (kind == TorchOp::PRODUCT) result.mul_(rows[rank]);
        if (kind == TorchOp::BAND) result.bitwise_and_(rows[rank]);
        if (kind == TorchOp::BOR) result.bitwise_or_(rows[rank]);
        if (kind == TorchOp::BXOR) result.bitwise_xor_(rows[rank]);
      }
    });
  }

  TorchOp op_;
  at::ScalarType wire_;
  ReduceOp native_ = ReduceOp::Sum;
  bool folds_ = false;
  bool averages_ = false;
  bool divides_ = false;
  Call call_;
};

void reduce_rows(Transfer& transfer, const at::Tensor& output, const at::Tensor& rows,
                 const Reduction& reduction) {
  reduction.prepare(rows);
  reduction.reduce_scatter(transfer, rows);
  reduction.deliver(transfer, output, row(rows, transfer.group.rank(), output));
}

/// Every rank gets all ranks' entries. It blocks until they have told each other how many.
void sum_sparse(Transfer& transfer, const at::Tensor& tensor, const TorchOp& op) {
  if (op.op_ != TorchOp::SUM) refuse(transfer, "takes only ReduceOp.SUM for sparse tensors");
  const at::Tensor own = tensor.detach().coalesce();
  const at::Tensor counts = transfer.group.all_gather(
      at::scalar_tensor(own._nnz(), at::kLong),
      transfer.call.as(concat(transfer.call.label, " of sparse ", tensor.sizes())));
  const auto gather = [&](const at::Tensor& mine) {
    Tensors all(transfer.group.size());
    std::vector<std::int64_t> sizes = mine.sizes().vec();
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      sizes[0] = counts[rank].item<std::int64_t>();
      transfer.received.push_back(all[rank] = mine.new_empty(sizes));
    }
    all_gather(transfer, all, mine);
    return all;
  };
  const Tensors indices = gather(own._indices().t());
  const Tensors values = gather(own._values());
  transfer.epilogue.emplace_back([=] {
    tensor.copy_(at::_sparse_coo_tensor_unsafe(at::cat(indices).t(), at::cat(values),
                                               tensor.sizes(), tensor.options())
                     .coalesce());
  });
}

/// Collective, and blocks. Element [from][to] is how many elements one rank sends to another.
at::Tensor agree_on_sizes(const Transfer& transfer, const Tensors& outputs, const Tensors& inputs) {
  std::vector<std::int64_t> own;
  for (const Tensors* list : {&inputs, &outputs}) {
    for (const at::Tensor& tensor : *list) own.push_back(tensor.numel());
  }
  const int ranks = transfer.group.size();
  const at::Tensor all = transfer.group.all_gather(
      at::tensor(own).view({2, ranks}),
      transfer.call.as(concat(transfer.call.label, " of ", inputs[0].scalar_type())));
  const auto sizes = all.accessor<std::int64_t, 3>();
  const detail::Comm& group = transfer.group.state();
  for (int from = 0; from < ranks; ++from) {
    for (int to = 0; to < ranks; ++to) {
      if (sizes[from][0][to] == sizes[to][1][from]) continue;
      refuse(transfer,
             concat("sends ", sizes[from][0][to], " elements from rank ", group.global_rank(from),
                    " to rank ", group.global_rank(to), ", which expects ", sizes[to][1][from]));
    }
  }
  return all.select(1, 0);
}

}  // namespace

void refuse(const Transfer& transfer, const std::string& reason) {
  throw Error(concat("the backend allstep's ", transfer.call.label, " at ", transfer.call.place(),
                     ' ', reason));
}

void broadcast(Transfer& transfer, const at::Tensor& tensor, int root) {
  const at::Tensor target = checked(transfer, tensor);
  const at::Tensor staged = detail::plain_form(*transfer.communicator, target);
  transfer.parts.push_back(
      transfer.communicator->broadcast(buffer(transfer, staged), root, transfer.call));
  if (transfer.group.rank() == root) return;
  transfer.received.push_back(staged);
  copy_later(transfer, target, staged);
}

void all_reduce(Transfer& transfer, const at::Tensor& tensor, const TorchOp& op, bool keep) {
  if (tensor.is_sparse() && keep) return sum_sparse(transfer, tensor, op);
  const at::Tensor target = checked(transfer, tensor);
  const Reduction reduction(transfer, op, target.scalar_type());
  const at::Tensor staged = detail::plain_form(
      *transfer.communicator, target.to(reduction.wire(), /*non_blocking=*/false, /*copy=*/!keep));
  reduction.prepare(staged);
  reduction.all_reduce(transfer, staged);
  if (keep) reduction.deliver(transfer, target, staged);
}

void all_gather(Transfer& transfer, const Tensors& outputs, const at::Tensor& input) {
  const int rank = transfer.group.rank();
  const at::Tensor own = checked(transfer, input);
  std::int64_t width = own.numel();
  if (!outputs.empty()) {
    width = check_list(transfer, outputs, own.scalar_type());
    checked(transfer, outputs[rank], own.scalar_type(), own.numel());
  }
  const at::Tensor rows = own.new_empty({transfer.group.size(), width});
  gather_rows(transfer, rows, own, transfer.call);
  for (int peer = 0; peer < std::ssize(outputs); ++peer) {
    copy_later(transfer, outputs[peer].detach(), row(rows, peer, outputs[peer]));
  }
}

void all_gather_into(Transfer& transfer, const at::Tensor& output, const at::Tensor& input) {
  const int ranks = transfer.group.size();
  const at::Tensor own = checked(transfer, input);
  const at::Tensor target = checked(transfer, output, own.scalar_type(), own.numel() * ranks);
  const at::Tensor staged = detail::plain_form(*transfer.communicator, target);
  gather_rows(transfer, staged.view({ranks, own.numel()}), own, transfer.call);
  copy_later(transfer, target, staged);
}

void reduce_scatter(Transfer& transfer, const at::Tensor& output, const Tensors& inputs,
                    const TorchOp& op) {
  const Reduction reduction(transfer, op, output.scalar_type());
  const std::int64_t width = check_list(transfer, inputs, output.scalar_type());
  const at::Tensor target =
      checked(transfer, output, output.scalar_type(), inputs[transfer.group.rank()].numel());
  const at::Tensor rows = target.new_zeros({transfer.group.size(), width}, reduction.wire());
  for (int peer = 0; peer < std::ssize(inputs); ++peer) {
    row(rows, peer, inputs[peer]).copy_(inputs[peer].detach());
  }
  reduce_rows(transfer, target, rows, reduction);
}

void reduce_scatter_from(Transfer& transfer, const at::Tensor& output, const at::Tensor& input,
                         const TorchOp& op) {
  const int ranks = transfer.group.size();
  const at::Tensor target = checked(transfer, output);
  const at::Tensor whole = checked(transfer, input, target.scalar_type(), target.numel() * ranks);
  const Reduction reduction(transfer, op, target.scalar_type());
  if (reduction.wire() == target.scalar_type() && !reduction.changes_addends() &&
      serves_as_part(transfer, target, whole)) {
    reduction.reduce_scatter(transfer, buffer(transfer, whole, target));
    return reduction.deliver(transfer, target, target);
  }
  const at::Tensor rows = target.new_empty({ranks, target.numel()}, reduction.wire());
  rows.view(whole.sizes()).copy_(whole);
  reduce_rows(transfer, target, rows, reduction);
}

// One gather to each rank. Between hosts only the bytes that a rank needs travel to it.
void all_to_all(Transfer& transfer, const Tensors& outputs, const Tensors& inputs) {
  if (inputs.empty()) refuse(transfer, "has no tensor");
  check_list(transfer, inputs, inputs[0].scalar_type());
  check_list(transfer, outputs, inputs[0].scalar_type());
  const at::Tensor agreed = agree_on_sizes(transfer, outputs, inputs);
  const auto sizes = agreed.accessor<std::int64_t, 2>();
  const int rank = transfer.group.rank();
  const int ranks = transfer.group.size();
  for (int to = 0; to < ranks; ++to) {
    const at::Tensor own = inputs[to].detach();
    const auto element = static_cast<std::int64_t>(own.element_size());
    std::vector<std::size_t> filled(ranks);
    for (int from = 0; from < ranks; ++from) filled[from] = sizes[from][to] * element;
    const at::Tensor rows =
        own.new_empty({ranks, static_cast<std::int64_t>(std::ranges::max(filled)) / element});
    row(rows, rank, own).copy_(own);
    transfer.parts.push_back(
        transfer.communicator->gather(buffer(transfer, rows), to, filled, transfer.call));
    if (to != rank) continue;
    transfer.received.push_back(rows);
    for (int from = 0; from < ranks; ++from) {
      copy_later(transfer, outputs[from].detach(), row(rows, from, outputs[from]));
    }
  }
}

Tensors split_rows(const Transfer& transfer, const at::Tensor& tensor,
                   const std::vector<std::int64_t>& sizes) {
  const int ranks = transfer.group.size();
  const at::Tensor whole = at::atleast_1d(checked(transfer, tensor));
  const std::vector<std::int64_t> pieces =
      sizes.empty() ? std::vector(ranks, whole.size(0) / ranks) : sizes;
  if (std::ssize(pieces) != ranks || std::ranges::min(pieces) < 0 ||
      std::reduce(pieces.begin(), pieces.end()) != whole.size(0)) {
    refuse(transfer, concat("cannot split ", whole.size(0), " rows among ", ranks, " ranks ",
                            sizes.empty() ? "evenly" : concat("as ", at::IntArrayRef(sizes))));
  }
  return whole.split_with_sizes(pieces);
}

void scatter(Transfer& transfer, const at::Tensor& output, const Tensors& inputs, int root) {
  const at::Tensor target = checked(transfer, output);
  const at::Tensor rows = target.new_empty({transfer.group.size(), target.numel()});
  if (transfer.group.rank() == root) check_list(transfer, inputs, target.scalar_type());
  for (int peer = 0; peer < std::ssize(inputs); ++peer) {
    const at::Tensor input = checked(transfer, inputs[peer], target.scalar_type(), target.numel());
    row(rows, peer, input).copy_(input);
  }
  transfer.received.push_back(rows);
  transfer.parts.push_back(
      transfer.communicator->broadcast(buffer(transfer, rows), root, transfer.call));
  copy_later(transfer, target, row(rows, transfer.group.rank(), target));
}

}  // namespace allstep::python::transfers
