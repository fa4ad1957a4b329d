#pragma once

#include <memory>

#include "python/core/convert.h"
#include "trainer/config/document.h"
#include "trainer/tasks/module.h"

// The trainer's loop runs without the GIL, and comes back into Python through these.
namespace allstep::python {

/// An object that any thread may copy and drop, with or without the GIL.
class Held {
 public:
  explicit Held(py::object object);

  const py::object& operator*() const { return *object_; }
  const py::object* operator->() const { return object_.get(); }

 private:
  std::shared_ptr<const py::object> object_;
};

/// Throws what the trainer expects: allstep's own errors as they were, and others as their
/// traceback.
[[noreturn]] void throw_for_trainer(const py::error_already_set& error);

/// Runs `action` with the GIL.
template <typename Action>
auto in_python(const Action& action) {
  const py::gil_scoped_acquire held;
  try {
    return action();
  } catch (const py::error_already_set& error) {
    throw_for_trainer(error);
  }
}

/// Throws an InputError for a date.
py::object from_entry(const trainer::Entry& entry);

/// An allstep._trained_model.TrainedModel, and its mirror.
class MirroredModel {
 public:
  explicit MirroredModel(const py::object& model);

  const std::shared_ptr<torch::nn::Module>& mirror() const { return mirror_; }

  /// Calls a `function` that runs the model. It needs the GIL.
  py::object run(const py::object& function, const py::object& input) const;

 private:
  void reflect() const;

  Held model_;
  Held run_;
  std::shared_ptr<torch::nn::Module> mirror_;
};

}  // namespace allstep::python
