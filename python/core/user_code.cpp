#include "python/core/user_code.h"

#include <algorithm>

#include "trainer/tasks/foreign.h"
#include "trainer/tasks/mirror.h"

namespace allstep::python {
namespace {

py::object from_literal(const trainer::Literal& literal, const trainer::Entry& entry) {
  return std::visit(
      [&]<typename Kind>(const Kind& content) -> py::object {
        if constexpr (std::is_same_v<Kind, std::monostate>) {
          entry.must_be("made of numbers, text, booleans, lists and tables");
        } else if constexpr (std::is_same_v<Kind, trainer::Literal::List>) {
          py::list items;
          for (const trainer::Literal& item : content) items.append(from_literal(item, entry));
          return items;
        } else if constexpr (std::is_same_v<Kind, trainer::Literal::Table>) {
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

trainer::Original original_of(const Held& model) {
  trainer::Original original{
      .set_training = [model](bool on) { in_python([&] { model->attr("set_training")(on); }); },
      .join_replica = [model] { in_python([&] { model->attr("join_replica")(); }); }};
  const Held extra(model->attr("extra_state"));
  if (extra->is_none()) return original;
  original.save = [extra] {
    return in_python([&] { return to_value(extra->attr("state_dict")()); });
  };
  original.restore = [extra](const Value& saved) {
    in_python([&] { extra->attr("load_state_dict")(from_value(saved)); });
  };
  return original;
}

}  // namespace

Held::Held(py::object object)
    : object_(new py::object(std::move(object)), [](const py::object* dropped) {
        const py::gil_scoped_acquire held;
        delete dropped;
      }) {}

void throw_for_trainer(const py::error_already_set& error) {
  const py::module_ core = py::module_::import("allstep._core");
  const py::module_ user_code = py::module_::import("allstep._user_code");
  const py::object& exception = error.value();
  if (error.trace()) PyException_SetTraceback(exception.ptr(), error.trace().ptr());
  const auto text = to_value(user_code.attr("describe")(exception)).as<std::string>();
  if (error.matches(core.attr("PeerError"))) {
    const int rank = exception.attr("rank").cast<int>();
    const auto cause = std::ranges::find(kCauses, exception.attr("cause").cast<std::string>());
    throw PeerError(rank,
                    detail::replace_all(text, detail::concat(" (caused by rank ", rank, ")"), ""),
                    static_cast<PeerError::Cause>(cause - kCauses.begin()));
  }
  if (error.matches(core.attr("MismatchError"))) throw MismatchError(text);
  if (error.matches(core.attr("Error"))) throw InputError(text);
  if (error.matches(user_code.attr("MACHINE_FAULTS"))) throw std::runtime_error(text);
  throw trainer::CodeError(text);
}

py::object from_entry(const trainer::Entry& entry) { return from_literal(entry.value, entry); }

MirroredModel::MirroredModel(const py::object& model)
    : model_(model), run_(model.attr("run")), mirror_(trainer::make_mirror(original_of(model_))) {
  reflect();
}

py::object MirroredModel::run(const py::object& function, const py::object& input) const {
  const py::tuple result = (*run_)(function, input, trainer::peek_at_random_stream());
  if (PyTuple_GET_ITEM(result.ptr(), 1) == Py_True) reflect();
  return result[0];
}

void MirroredModel::reflect() const {
  auto [parameters, buffers] =
      model_->attr("tensors")().cast<std::pair<NamedTensors, NamedTensors>>();
  trainer::reflect(*mirror_, std::move(parameters), std::move(buffers));
}

}  // namespace allstep::python
