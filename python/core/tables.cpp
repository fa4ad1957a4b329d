#include "python/core/tables.h"

namespace allstep::python {
namespace {

using namespace py::literals;

/// The fields of an allstep._trainer.tables.request.Request, but for its tokenizer.
py::dict table_fields(const trainer::Config& config, const trainer::TableRequest& request) {
  const trainer::DataConfig& data = config.data;
  py::dict paths;
  for (const auto& [key, path] : {std::pair("data.path", &data.path),
                                  {"data.validation_path", &data.validation_path},
                                  {"data.test_path", &data.test_path},
                                  {"data.image_folder", &data.image_folder},
                                  {"--input", &request.input}}) {
    if (!path->empty()) paths[key] = std::filesystem::absolute(*path);
  }
  const auto choose_held_out = [&request](std::int64_t rows) {
    const std::vector<bool> chosen = request.choose_held_out(rows);
    return py::bytes(std::string(chosen.begin(), chosen.end()));
  };
  const auto origin = [&config](const std::string& key) {
    return from_value(config.document.origin(key));
  };
  return py::dict(
      "paths"_a = paths, "label"_a = data.label, "target"_a = data.target, "text"_a = data.text,
      "prompt"_a = data.prompt, "completion"_a = data.completion, "image"_a = data.image,
      "ignore"_a = data.ignore, "categorical"_a = data.categorical, "decimal"_a = data.decimal,
      "sequence_length"_a = data.sequence_length.value_or(0), "end_token"_a = data.end_token,
      "validation"_a = data.validation, "seed"_a = config.train.seed,
      "labelled"_a = request.labelled, "learnt"_a = request.learnt,
      "choose_held_out"_a = py::cpp_function(choose_held_out),
      "origin"_a = py::cpp_function(origin));
}

trainer::ConvertedTable converted_table(const py::dict& summary) {
  using Path = std::filesystem::path;
  return {.folder = summary["folder"].cast<Path>(),
          .learnt = summary["learnt"].cast<std::string>(),
          .widths = summary["widths"].cast<std::vector<std::int64_t>>(),
          .class_names = summary["classes"].cast<std::vector<std::string>>(),
          .label_mean = summary["label_mean"].cast<double>(),
          .label_std = summary["label_std"].cast<double>(),
          .image_folders = summary["image_folders"].cast<std::map<std::string, Path>>(),
          .description = summary["description"].cast<std::string>(),
          .warnings = summary["warnings"].cast<std::vector<std::string>>()};
}

}  // namespace

trainer::ConvertedTable convert_table(const py::object& convert, const trainer::Config& config,
                                      const trainer::TableRequest& request,
                                      const py::object& tokenizer) {
  const py::dict fields = table_fields(config, request);
  fields["tokenizer"] = tokenizer;
  return converted_table(convert(fields, request.cache));
}

}  // namespace allstep::python
