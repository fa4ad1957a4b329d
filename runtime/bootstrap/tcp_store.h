#pragma once

#include <memory>

#include "collectives/store.h"
#include "runtime/bootstrap/environment.h"

namespace allstep::detail {

/// Collective. Meets the other ranks at MASTER_ADDR:MASTER_PORT, where torchrun's agent or else
/// rank 0 serves a store. The result holds no key of any earlier group or attempt.
std::unique_ptr<Store> meet_at_master(const Environment& environment, Seconds timeout);

}  // namespace allstep::detail
