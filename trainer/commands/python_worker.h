#pragma once

#include "trainer/config/config.h"

namespace allstep::trainer {

/// Whether task.program is FILE.py or FILE.py:CLASS.
bool names_python_task(const Document& document);

/// The first key that needs Python, or nothing.
std::optional<std::string> key_for_python(const Config& config);

/// Replaces this process with a Python that runs the same command line in the same loop. Throws an
/// InputError about `subject` if it cannot.
[[noreturn]] void become_python_worker(const std::string& subject, int argc,
                                       const char* const* argv);

}  // namespace allstep::trainer
