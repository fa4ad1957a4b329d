#pragma once

#include <memory>

#include "common/config/document.h"
#include "python/core/convert.h"
#include "trainer/tasks/module.h"

// The trainer's loop runs without the GIL. This file is its way back into Python.
namespace allstep::python {

/// A Python object that any thread may copy and drop, with or without the GIL.
class SharedObject {
 public:
  explicit SharedObject(py::object object);

  const py::object& operator*() const { return *object_; }
  const py::object* operator->() const { return object_.get(); }

 private:
  std::shared_ptr<const py::object> object_;
};

/// Runs actions with the GIL, and turns their Python exceptions into the trainer's.
class InPython {
 public:
  /// `explain` is allstep._trainer.user_code.explain.
  explicit InPython(py::object explain) : explain_(std::move(explain)) {}

  template <typename Action>
  auto operator()(const Action& action) const {
    const py::gil_scoped_acquire held;
    try {
      return action();
    } catch (const py::error_already_set& error) {
      translate(error);
    }
  }

 private:
  [[noreturn]] void translate(const py::error_already_set& error) const;

  SharedObject explain_;
};

/// A config's value as a Python object. Throws an InputError for a date.
py::object from_entry(const detail::Entry& entry);

/// An allstep._trainer.model.TrainedModel, and the proxy that stands for it in the trainer.
class PythonModel {
 public:
  PythonModel(const py::object& model, const InPython& in_python);

  const std::shared_ptr<torch::nn::Module>& proxy() const { return proxy_; }

  /// Calls a `function` that runs the model. The caller holds the GIL.
  py::object run(const py::object& function, const py::object& input) const;

 private:
  void refresh() const;

  SharedObject model_;
  SharedObject run_;
  std::shared_ptr<torch::nn::Module> proxy_;
};

void bind_trained_model(py::module_& module);

}  // namespace allstep::python
