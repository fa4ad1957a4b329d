#pragma once

#include "common/text.h"
#include "launcher/errors.h"

namespace allstep::launcher {

/// Does what `allstep WORDS...` asks, and returns the exit code.
int run_command(const Words& words);

/// Runs `allstep doctor`, and returns its exit code.
int doctor();

}  // namespace allstep::launcher
