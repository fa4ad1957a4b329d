#pragma once

#include <allstep/group_options.h>

#include <string>

#include "common/host.h"
#include "common/seconds.h"

namespace allstep::detail {

/// GroupOptions with the ALLSTEP_ variables applied. The device follows from a named backend.
struct Request {
  std::string backend;
  std::string device;
  Seconds timeout;
  std::string compression;  ///< Of messages between hosts: "auto", "on" or "off".
};

Request read_request(const GroupOptions& options, const VariableLookup& variables);

}  // namespace allstep::detail
