#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "python/core/torch_work.h"

// The collectives of torch.distributed in terms of a Communicator's. Each checks its arguments,
// and adds its parts and their epilogue to a transfer.
namespace allstep::python::transfers {

using Tensors = std::vector<at::Tensor>;

void broadcast(Transfer& transfer, const at::Tensor& tensor, int root);
/// A rank that does not `keep` the result leaves its tensor as it is.
void all_reduce(Transfer& transfer, const at::Tensor& tensor, const c10d::ReduceOp& op,
                bool keep = true);
/// `outputs` is empty on a rank that wants none. Otherwise their sizes may differ.
void all_gather(Transfer& transfer, const Tensors& outputs, const at::Tensor& input);
void all_gather_into(Transfer& transfer, const at::Tensor& output, const at::Tensor& input);
void reduce_scatter(Transfer& transfer, const at::Tensor& output, const Tensors& inputs,
                    const c10d::ReduceOp& op);
void reduce_scatter_from(Transfer& transfer, const at::Tensor& output, const at::Tensor& input,
                         const c10d::ReduceOp& op);
/// Blocks until the ranks have told each other the sizes, which may all differ.
void all_to_all(Transfer& transfer, const Tensors& outputs, const Tensors& inputs);
/// A tensor's rows in one piece for each rank: of the given `sizes`, or without any, equal ones.
Tensors split_rows(const Transfer& transfer, const at::Tensor& tensor,
                   const std::vector<std::int64_t>& sizes);
void scatter(Transfer& transfer, const at::Tensor& output, const Tensors& inputs, int root);

/// Throws an error that names the call.
[[noreturn]] void refuse(const Transfer& transfer, const std::string& reason);

}  // namespace allstep::python::transfers
