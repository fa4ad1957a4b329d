#pragma once

namespace allstep::trainer {

class Interpreter;

/// run_task() for all that a config can name. Without `python`, a job that needs it replaces the
/// process with one that has it.
int run_built_in(int argc, const char* const* argv, const Interpreter* python = nullptr);

}  // namespace allstep::trainer
