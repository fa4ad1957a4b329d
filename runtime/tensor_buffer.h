#pragma once

#include <ATen/core/Tensor.h>
#include <allstep/detail/communicator.h>

#include <optional>
#include <vector>

namespace allstep::detail {

/// Nothing for a type that the backends cannot reduce.
std::optional<DataType> data_type_of(at::ScalarType type);

/// A contiguous tensor's memory, kept alive for the collective. Other types than the backends' are
/// passed as bytes.
Buffer buffer_of(const at::Tensor& tensor, std::vector<Stream> producers = {});

inline Buffer buffer_of(std::vector<double>& values) {
  return {values.data(), values.size(), DataType::Float64};
}
inline Buffer buffer_of(std::vector<std::int64_t>& values) {
  return {values.data(), values.size(), DataType::Int64};
}
inline Buffer buffer_of(std::vector<std::uint8_t>& values) {
  return {values.data(), values.size(), DataType::UInt8};
}

}  // namespace allstep::detail
