#pragma once

#include <memory>

#include "python/core/convert.h"
#include "runtime/api/internal.h"

namespace allstep::python {

/// The runtime's view of an allstep._replica.fsdp.ShardedModel, or null for None.
std::shared_ptr<detail::ShardedParameters> sharded_parameters_of(const py::object& model);

}  // namespace allstep::python
