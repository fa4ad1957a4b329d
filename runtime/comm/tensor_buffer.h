#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "collectives/communicator.h"

namespace allstep::detail {

/// Nothing for a type that the backends cannot reduce.
std::optional<DataType> data_type_of(at::ScalarType type);

/// A contiguous tensor's memory, kept alive for the collective. Other types than the backends' are
/// passed as bytes.
Buffer buffer_of(const at::Tensor& tensor, std::vector<Stream> producers = {});

/// Whether a collective can work on a tensor of the program's where it lies: its memory is its
/// values in order, and is not registered, as what the other ranks pass might not be.
bool is_plain(const Communicator& communicator, const at::Tensor& tensor);
/// The tensor itself if it is plain, else a copy that is.
at::Tensor plain_form(const Communicator& communicator, const at::Tensor& tensor);

struct Comm;

/// Collective. Sums a contiguous tensor on the group's device. Unlike Group::all_reduce() it spends
/// no launch on marking a void result, so the failure flag must gate what comes of it.
void sum_unmarked(Comm& group, const at::Tensor& tensor, const Call& call);

}  // namespace allstep::detail
