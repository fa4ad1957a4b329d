// Batch norm over the global batch. The other half is allstep/_nn/.

#include "runtime/api/internal.h"

#include "python/core/convert.h"

namespace allstep::python {
namespace {

using TensorOrNone = const std::optional<at::Tensor>&;

at::Tensor or_undefined(TensorOrNone tensor) { return tensor.value_or(at::Tensor()); }

at::Tensor batch_norm(const Group& group, const std::string& name, const at::Tensor& input,
                      TensorOrNone weight, TensorOrNone bias, TensorOrNone mean,
                      TensorOrNone variance, TensorOrNone batches, std::optional<double> momentum,
                      double eps) {
  const detail::NormLayer layer{name,
                                or_undefined(weight),
                                or_undefined(bias),
                                or_undefined(mean),
                                or_undefined(variance),
                                momentum,
                                or_undefined(batches),
                                eps};
  return collective(
      [&](const Call& call) { return detail::sync_batch_norm(group, input, layer, call); });
}

}  // namespace

void bind_batch_norm(py::module_& module) {
  py::class_<detail::SyncedLayer>(module, "SyncedLayer")
      .def(py::init([](const std::string& name, TensorOrNone mean, TensorOrNone variance,
                       TensorOrNone batches, bool is_late) {
        return detail::SyncedLayer{name, or_undefined(mean), or_undefined(variance),
                                   or_undefined(batches), is_late};
      }));
  module.def("sync_batch_norm", batch_norm);
  module.def("name_new_layer", detail::name_new_layer);
}

}  // namespace allstep::python
