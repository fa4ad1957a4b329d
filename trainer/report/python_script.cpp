#include "trainer/report/python_script.h"

#include <dlfcn.h>

#include "trainer/report/files.h"

namespace allstep::trainer {

Path find_python_script(const std::string& name) {
  // The running program may be Python itself, or the user's own worker.
  Dl_info info{};
  ::dladdr(reinterpret_cast<const void*>(&find_python_script), &info);
  const Path library = std::filesystem::weakly_canonical(info.dli_fname);
  const Path root = library.parent_path().parent_path();
  for (const Path& packages : {root.parent_path(), root / "python"}) {
    if (Path script = packages / "_allstep_installation" / name; is_present(script)) return script;
  }
  throw Error(concat(library.string(),
                     " came without allstep's Python package. Install allstep with pip, or build "
                     "it with ALLSTEP_BUILD_PYTHON=ON."));
}

}  // namespace allstep::trainer
