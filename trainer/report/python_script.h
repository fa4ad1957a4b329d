#pragma once

#include "trainer/report/text.h"

namespace allstep::trainer {

/// Finds a script of _allstep_installation in the package that was built with this library: in a
/// wheel, or in the build tree. Throws an Error if there is none.
Path find_python_script(const std::string& name);

}  // namespace allstep::trainer
