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

}  // namespace allstep::detail
