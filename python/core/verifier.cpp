// A worker's part in `allstep verify`.

#include "python/core/convert.h"
#include "runtime/api/internal.h"

namespace allstep::python {

void bind_verifier(py::module_& module) {
  using detail::Verifier;
  py::class_<Verifier, std::unique_ptr<Verifier, py::nodelete>>(module, "Verifier")
      .def("seed_if_unseeded", &Verifier::seed_if_unseeded)
      .def("batch_factor", &Verifier::batch_factor)
      .def("split", &Verifier::split)
      .def("give_up", &Verifier::give_up)
      .def("doubt",
           [](Verifier& verifier, const std::string& what) {
             verifier.note({detail::Observation::Kind::Doubt, 0, what});
           })
      .def("set_collating",
           [](Verifier& /*verifier*/, bool on) { detail::Draws::set_collating(on); })
      .def("add_tensor",
           [](Verifier& verifier, const std::string& name, const std::string& source,
              const at::Tensor& tensor) { verifier.forward().add_tensor(name, source, tensor); })
      .def("set_attribute", [](Verifier& verifier, const std::string& name,
                               double value) { verifier.forward().set_attribute(name, value); })
      .def("set_generator", [](Verifier& verifier, const std::string& name, double checksum) {
        verifier.forward().set_generator(name, checksum);
      });
  module.def("active_verifier", &Verifier::active, py::return_value_policy::reference,
             "None unless `allstep verify` has started this process.");
}

}  // namespace allstep::python
