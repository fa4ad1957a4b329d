#pragma once

#include "collectives/mpi/plugin.h"
#include "runtime/bootstrap/device_plugin.h"

// MPI and CUDA are loaded only by jobs that use them, and stay loaded.
namespace allstep::detail {

/// Whether liballstep_<name>.so lies beside the runtime library.
bool has_plugin(const std::string& name);

/// These throw an Error that says what is missing.
MpiPlugin& mpi_plugin();
DevicePlugin& device_plugin();

/// Whether ALLSTEP_DEVICE_PLUGIN names a library that takes the place of liballstep_cuda.so.
bool has_other_device_plugin();

}  // namespace allstep::detail
