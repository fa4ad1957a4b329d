#pragma once

#include "python/core/convert.h"
#include "trainer/config/config.h"
#include "trainer/data/table_converter.h"

namespace allstep::python {

/// Calls `convert`, which is allstep._trainer.tables.convert_table. The caller holds the GIL.
trainer::ConvertedTable convert_table(const py::object& convert, const trainer::Config& config,
                                      const trainer::TableRequest& request,
                                      const py::object& tokenizer);

}  // namespace allstep::python
