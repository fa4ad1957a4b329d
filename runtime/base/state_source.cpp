#include <allstep/detail/stateful.h>

namespace allstep::detail {

at::Tensor StateSource::slice(const std::string& name, at::IntArrayRef strides, std::int64_t begin,
                              std::int64_t count) const {
  at::Tensor whole = tensor(name);
  if (whole.strides() != strides)
    whole = whole.new_empty_strided(whole.sizes(), strides).copy_(whole);
  return whole.as_strided({count}, {1}, whole.storage_offset() + begin);
}

void StateSource::visit_tensors(const Visit& visit) const {
  for (const std::string& name : tensor_names()) visit(name, tensor(name));
}

}  // namespace allstep::detail
