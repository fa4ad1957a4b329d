#pragma once

namespace allstep::trainer {

/// run_task() for the models and data formats that a config can name.
int run_built_in(int argc, const char* const* argv);

}  // namespace allstep::trainer
