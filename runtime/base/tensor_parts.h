#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

// Views that let any tensor be copied, sent and stored as ordinary ones.
namespace allstep::detail {

/// The tensor itself, or a sparse one's indices and values.
std::vector<at::Tensor> dense_parts(const at::Tensor& tensor);

/// The same bits in a type that safetensors names and all of ATen's copies take.
at::Tensor as_plain(const at::Tensor& tensor);
at::Tensor from_plain(const at::Tensor& plain, at::ScalarType type);

/// The dimensions along which expand() has made a dense tensor repeat its elements.
std::vector<std::int64_t> repeated_dims(const at::Tensor& tensor);
/// The first entry along each of `dims`.
at::Tensor first_along(at::Tensor tensor, const std::vector<std::int64_t>& dims);

}  // namespace allstep::detail
