#include "runtime/base/tensor_parts.h"

#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

namespace allstep::detail {

std::vector<at::Tensor> dense_parts(const at::Tensor& tensor) {
  switch (tensor.layout()) {
    case at::kSparse:
      return {tensor._indices(), tensor._values()};
    case at::kSparseCsr:
    case at::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    case at::kSparseCsc:
    case at::kSparseBsc:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
    default:
      return {tensor};
  }
}

at::Tensor as_plain(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kComplexDouble:
    case at::kComplexHalf:
      return at::view_as_real(tensor.resolve_conj());
    case at::kBool:
    case at::kHalf:
    case at::kBFloat16:
    case at::kFloat8_e4m3fn:
    case at::kFloat8_e4m3fnuz:
    case at::kFloat8_e5m2:
    case at::kFloat8_e5m2fnuz:
    case at::kChar:
    case at::kByte:
    case at::kShort:
    case at::kUInt16:
      return tensor;
    default:
      if (tensor.element_size() > 2) return tensor;
      return tensor.view(tensor.element_size() == 1 ? at::kByte : at::kShort);
  }
}

at::Tensor from_plain(const at::Tensor& plain, at::ScalarType type) {
  if (plain.scalar_type() == type) return plain;
  return at::isComplexType(type) ? at::view_as_complex(plain) : plain.view(type);
}

std::vector<std::int64_t> repeated_dims(const at::Tensor& tensor) {
  std::vector<std::int64_t> dims;
  if (tensor.layout() != at::kStrided || tensor.is_contiguous()) return dims;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) dims.push_back(dim);
  }
  return dims;
}

at::Tensor first_along(at::Tensor tensor, const std::vector<std::int64_t>& dims) {
  for (const std::int64_t dim : dims) tensor = tensor.narrow(dim, 0, 1);
  return tensor;
}

}  // namespace allstep::detail
