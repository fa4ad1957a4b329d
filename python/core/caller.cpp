// Which line of the user's program a collective belongs to.

#include <algorithm>
#include <filesystem>
#include <string>
#include <unordered_map>

#include "python/core/convert.h"
#include "python/core/signals.h"

namespace allstep::python {
namespace {

struct SourceFile {
  const char* name;
  bool is_users;
  std::string package;  ///< The installed package that holds the file, if one does.
};

std::filesystem::path folder_of(const char* module) {
  return std::filesystem::path(bytes_of(py::module_::import(module).attr("__file__")))
      .parent_path();
}

SourceFile classify(const std::string& name) {
  const std::filesystem::path path = std::filesystem::path(name).lexically_normal();
  const auto packages = std::ranges::find_if(
      path, [](const auto& part) { return part == "site-packages" || part == "dist-packages"; });
  if (packages != path.end() && std::next(packages) != path.end()) {
    return {as_literal(name), false, *std::next(packages)};
  }
  const auto is_in = [&](const std::filesystem::path& folder) {
    return std::ranges::mismatch(folder, path).in1 == folder.end();
  };
  // Beside the interpreter lie the installed programs' entry points. allstep and torch may run from
  // their build trees.
  const std::filesystem::path interpreter = bytes_of(py::module_::import("sys").attr("executable"));
  const bool is_library =
      name.starts_with("<frozen ") || is_in(folder_of("os")) || is_in(folder_of("allstep")) ||
      is_in(folder_of("torch")) ||
      (path.has_parent_path() && path.parent_path() == interpreter.parent_path());
  return {as_literal(name), !is_library, {}};
}

const SourceFile& source_of(const py::object& frame) {
  static auto* const known = new std::unordered_map<std::string, SourceFile>();
  const std::string name = bytes_of(frame.attr("f_code").attr("co_filename"));
  const auto found = known->find(name);
  return (found != known->end() ? found : known->emplace(name, classify(name)).first)->second;
}

py::object innermost_frame() {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  return frame ? frame : py::none();
}

py::object main_threads_frame() {
  const py::object thread = py::module_::import("threading").attr("main_thread")();
  return py::module_::import("sys").attr("_current_frames")().attr("get")(thread.attr("ident"));
}

/// The first frame from `frame` outwards whose file is `wanted`, or None.
template <typename Test>
py::object find_frame(py::object frame, const Test& wanted) {
  while (!frame.is_none() && !wanted(source_of(frame))) frame = frame.attr("f_back");
  return frame;
}

py::object users_frame() {
  std::string program;  // The outermost installed package on the stack that was searched last.
  const auto is_users = [&](const SourceFile& source) {
    if (!source.package.empty()) program = source.package;
    return source.is_users;
  };
  py::object frame = find_frame(innermost_frame(), is_users);
  if (!frame.is_none()) return frame;
  // Autograd's thread for a device runs no user code, but works for the line that waits for it.
  const py::object main = main_threads_frame();
  frame = find_frame(main, is_users);
  if (!frame.is_none()) return frame;
  return find_frame(main, [&](const SourceFile& source) { return source.package == program; });
}

}  // namespace

Call caller(const std::string& label) {
  Call call(label);
  const py::object frame = users_frame();
  if (!frame.is_none()) {
    call.file = source_of(frame).name;
    call.line = frame.attr("f_lineno").cast<int>();
  }
  begin_call(call);
  return call;
}

}  // namespace allstep::python
