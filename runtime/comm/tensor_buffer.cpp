#include "runtime/comm/tensor_buffer.h"

#include "runtime/comm/comm.h"

namespace allstep::detail {

std::optional<DataType> data_type_of(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return DataType::Float32;
    case at::kDouble:
      return DataType::Float64;
    case at::kHalf:
      return DataType::Float16;
    case at::kBFloat16:
      return DataType::BFloat16;
    case at::kChar:
      return DataType::Int8;
    case at::kByte:
      return DataType::UInt8;
    case at::kInt:
      return DataType::Int32;
    case at::kLong:
      return DataType::Int64;
    default:
      return std::nullopt;
  }
}

Buffer buffer_of(const at::Tensor& tensor, std::vector<Stream> producers) {
  const DataType type = data_type_of(tensor.scalar_type()).value_or(DataType::UInt8);
  return {tensor.data_ptr(), tensor.nbytes() / size_of(type), type,
          std::make_shared<c10::Storage>(tensor.storage()), std::move(producers)};
}

bool is_plain(const Communicator& communicator, const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !communicator.is_registered(tensor.const_data_ptr());
}

at::Tensor plain_form(const Communicator& communicator, const at::Tensor& tensor) {
  return is_plain(communicator, tensor) ? tensor : tensor.new_empty(tensor.sizes()).copy_(tensor);
}

void sum_unmarked(Comm& group, const at::Tensor& tensor, const Call& call) {
  group.join(group.tensors().all_reduce(buffer_of(tensor, {group.stream_sync().current_stream()}),
                                        ReduceOp::Sum, call));
}

}  // namespace allstep::detail
