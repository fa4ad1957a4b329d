#include "python/core/user_code.h"

#include <algorithm>

#include "trainer/tasks/foreign.h"
#include "trainer/tasks/python_module_proxy.h"

namespace allstep::python {
namespace {

py::object from_literal(const detail::Literal& literal, const detail::Entry& entry) {
  return std::visit(
      [&]<typename Kind>(const Kind& content) -> py::object {
        if constexpr (std::is_same_v<Kind, std::monostate>) {
          entry.must_be("made of numbers, text, booleans, lists and tables");
        } else if constexpr (std::is_same_v<Kind, detail::Literal::List>) {
          py::list items;
          for (const detail::Literal& item : content) items.append(from_literal(item, entry));
          return items;
        } else if constexpr (std::is_same_v<Kind, detail::Literal::Table>) {
          py::dict fields;
          for (std::size_t i = 0; i < content.names.size(); ++i)
            fields[from_value(content.names[i])] = from_literal(content.values[i], entry);
          return fields;
        } else {
          return from_value(content);
        }
      },
      literal.content);
}

trainer::Callbacks callbacks_of(const SharedObject& model, const InPython& in_python) {
  trainer::Callbacks callbacks{
      .set_training = [=](bool on) { in_python([&] { model->attr("set_training")(on); }); },
      .join_replica = [=] { in_python([&] { model->attr("join_replica")(); }); },
      .sync_layers =
          [=](const Group& group, int replica, bool stock_too) {
            return in_python([&] {
              return model->attr("sync_layers")(group, replica, stock_too)
                  .cast<std::vector<detail::SyncedLayer>>();
            });
          },
      .has_batch_norm = model->attr("has_batch_norm").cast<bool>()};
  if (model->attr("can_export").cast<bool>()) {
    callbacks.exporter = [=](const std::filesystem::path& folder,
                             const std::filesystem::path& target) {
      in_python([&] { model->attr("export")(folder, target); });
    };
  }
  const SharedObject extra(model->attr("extra_state"));
  if (extra->is_none()) return callbacks;
  callbacks.save = [=] { return in_python([&] { return to_value(extra->attr("state_dict")()); }); };
  callbacks.restore = [=](const Value& saved) {
    in_python([&] { extra->attr("load_state_dict")(from_value(saved)); });
  };
  return callbacks;
}

}  // namespace

SharedObject::SharedObject(py::object object)
    : object_(new py::object(std::move(object)), [](const py::object* dropped) {
        const py::gil_scoped_acquire held;
        delete dropped;
      }) {}

void InPython::translate(const py::error_already_set& error) const {
  const py::object& exception = error.value();
  if (error.trace()) PyException_SetTraceback(exception.ptr(), error.trace().ptr());
  const py::tuple explained = (*explain_)(exception);
  const auto kind = explained[0].cast<std::string>();
  const auto text = to_value(explained[1]).as<std::string>();
  if (kind == "peer") {
    const int rank = exception.attr("rank").cast<int>();
    const auto cause = std::ranges::find(kCauses, exception.attr("cause").cast<std::string>());
    throw PeerError(rank,
                    detail::replace_all(text, detail::concat(" (caused by rank ", rank, ")"), ""),
                    static_cast<PeerError::Cause>(cause - kCauses.begin()));
  }
  if (kind == "mismatch") throw MismatchError(text);
  if (kind == "input") throw InputError(text);
  if (kind == "machine") throw std::runtime_error(text);
  throw trainer::CodeError(text);
}

py::object from_entry(const detail::Entry& entry) { return from_literal(entry.value, entry); }

PythonModel::PythonModel(const py::object& model, const InPython& in_python)
    : model_(model),
      run_(model.attr("run")),
      proxy_(trainer::make_proxy(callbacks_of(model_, in_python))) {
  refresh();
}

py::object PythonModel::run(const py::object& function, const py::object& input) const {
  py::tuple result;
  try {
    result = (*run_)(function, input, trainer::peek_at_random_stream());
  } catch (...) {
    // Forward may have replaced a buffer before a peer died, and the rollback must reach that one.
    refresh();
    throw;
  }
  if (PyTuple_GET_ITEM(result.ptr(), 1) == Py_True) refresh();
  return result[0];
}

void PythonModel::refresh() const {
  auto [parameters, buffers] =
      model_->attr("tensors")().cast<std::pair<NamedTensors, NamedTensors>>();
  trainer::refresh(*proxy_, std::move(parameters), std::move(buffers));
}

}  // namespace allstep::python
