#pragma once

#include <allstep/call.h>
#include <allstep/error.h>
#include <allstep/value.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <array>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>

// Between Python's objects and allstep's. All of it needs the GIL.
namespace allstep::python {

namespace py = pybind11;

/// By PeerError::Cause.
inline constexpr std::array kCauses{"failed", "died", "left", "timed out"};

/// File names that are not UTF-8 travel as their bytes.
std::string bytes_of(py::handle text);
py::object text_of(std::string_view bytes);
std::int64_t integer_of(py::handle number);

class PackedLists;

/// With `packed`, a long list may become a list of one item, which only from_value() with the same
/// `packed` turns back. Concatenating such lists does no harm.
Value to_value(py::handle object, PackedLists* packed = nullptr);
py::object from_value(const Value& value, const PackedLists* packed = nullptr);

/// A copy that is never freed, for what takes a literal.
const char* as_literal(const std::string& text);

/// The innermost line of the user's own Python, which is what lies outside the installed packages
/// and the standard library. In a program that is itself installed, its package's innermost line.
Call caller(const std::string& label = "");

/// Runs `action(call)` without the GIL.
template <typename Action>
auto collective(const Action& action, const std::string& label = "") {
  const Call call = caller(label);
  const py::gil_scoped_release released;
  return action(call);
}

/// Releases the GIL if this thread holds it, for code that is called either way.
class ReleasedGil {
 public:
  ReleasedGil() {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released_.emplace();
  }

 private:
  std::optional<py::gil_scoped_release> released_;
};

/// Makes `error` the calling thread's Python exception, unless an interruption has set one.
void set_python_error(const Error& error);

template <typename Choice>
Choice choose(const char* argument, const std::string& name,
              std::initializer_list<std::pair<const char*, Choice>> choices) {
  std::string names;
  for (const auto& [candidate, choice] : choices) {
    if (name == candidate) return choice;
    names += std::string(names.empty() ? "'" : ", '") + candidate + "'";
  }
  throw py::value_error(std::string(argument) + " must be one of " + names + ", not '" + name +
                        "'");
}

void bind_errors(py::module_& module);
void bind_group(py::module_& module);
void bind_torch_backend(py::module_& module);
void bind_torch_store(py::module_& module);
void bind_training(py::module_& module);
void bind_adapter_loss(py::module_& module);
void bind_module_tables(py::module_& module);
void bind_sampler(py::module_& module);
void bind_micro_batches(py::module_& module);
void bind_data(py::module_& module);
void bind_batch_norm(py::module_& module);
void bind_checkpoints(py::module_& module);
void bind_trainer(py::module_& module);
void bind_verifier(py::module_& module);

/// Has reports on this process show Python's stacks.
void serve_stacks();

/// An attribute of this module, or a function that the package gave to its set_callbacks().
py::object core_attribute(const char* name);

}  // namespace allstep::python
