#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <allstep/gather.h>
#include <allstep/safetensors.h>

#include <algorithm>

#include "trainer/commands/commands.h"
#include "trainer/loop/agreement.h"
#include "trainer/loop/evaluation.h"
#include "trainer/report/job_inputs.h"
#include "trainer/report/json.h"

namespace allstep::trainer {
namespace {

enum class Format : std::uint8_t { Csv, JsonLines, Tensors };

Format format_of(const Path& file) {
  const std::string extension = lower_case(file.extension());
  if (extension == ".csv") return Format::Csv;
  if (extension == ".jsonl") return Format::JsonLines;
  if (extension == ".safetensors") return Format::Tensors;
  throw SharedError(concat("--output must end in .csv, .jsonl or .safetensors, and ",
                           short_path(file), " does not"));
}

/// A table takes the columns that have one value per sample; a safetensors file takes the tensors.
bool takes(Format format, const Value& column) {
  if (!column.is<at::Tensor>()) return format != Format::Tensors;
  return format == Format::Tensors || column.as<at::Tensor>().dim() == 1;
}

Cell cell_of(const Value& entry) {
  if (entry.is<at::Tensor>()) {
    const auto& number = entry.as<at::Tensor>();
    if (!number.is_floating_point()) return number.item<std::int64_t>();
    return number.scalar_type() == at::kDouble ? Cell(number.item<double>())
                                               : Cell(number.item<float>());
  }
  if (entry.is_none()) return {};
  if (entry.is<bool>()) return std::int64_t{entry.as<bool>()};
  if (entry.is<std::int64_t>()) return entry.as<std::int64_t>();
  return entry.is<double>() ? Cell(entry.as<double>()) : Cell(entry.as<std::string>());
}

/// Whether an entry holds several values, such as the boxes of one image.
bool is_nested(const Value& entry) {
  if (entry.is<at::Tensor>()) return entry.as<at::Tensor>().dim() > 0;
  return entry.is<List>() || entry.is<Tuple>() || entry.is<Dict>();
}

Json nested_json(const Value& entry) {
  if (!is_nested(entry)) return json_of(cell_of(entry));
  if (entry.is<Dict>()) {
    Json fields = Json::object();
    for (const auto& [name, field] : entry.as<Dict>()) fields[name] = nested_json(field);
    return fields;
  }
  Json items = Json::array();
  const auto add = [&](const Value& item) { items.push_back(nested_json(item)); };
  if (entry.is<at::Tensor>()) {
    std::ranges::for_each(entry.as<at::Tensor>().cpu().unbind(), add);
  } else if (entry.is<List>()) {
    std::ranges::for_each(entry.as<List>(), add);
  } else {
    std::ranges::for_each(entry.as<Tuple>(), add);
  }
  return items;
}

Value entry_at(const Value& column, std::int64_t row) {
  return column.is<at::Tensor>() ? Value(column.as<at::Tensor>()[row]) : column.as<List>()[row];
}

void check_column(const std::string& name, const Value& column, std::int64_t samples) {
  const bool fits =
      column.is<at::Tensor>()
          ? column.as<at::Tensor>().dim() > 0 && column.as<at::Tensor>().size(0) == samples
          : column.is<List>() && std::ssize(column.as<List>()) == samples;
  if (!fits) {
    refuse("the column ", in_quotes(name), " of the task's predict() must be a tensor or a list ",
           "with an entry for each of the batch's ", counted(samples, "sample"));
  }
  if (name == "input")
    refuse("the task's predict() has a column \"input\"; the trainer writes that one");
}

/// Whether a file is empty, or holds predictions that begin with these columns.
bool holds_predictions(const Path& file, const std::vector<std::string>& columns) {
  const std::string start = open_to_read(file).read(0, 1 << 20);
  if (start.empty()) return true;
  const std::string_view line = std::string_view(start).substr(0, start.find('\n'));
  if (format_of(file) == Format::Csv)
    return line.starts_with(detail::trim(csv_line({columns.begin(), columns.end()})));
  // The names are the keys of a line's object, or of the header of a safetensors file.
  const bool is_table = format_of(file) == Format::JsonLines;
  return std::ranges::all_of(columns, [&](const std::string& column) {
    return detail::contains(is_table ? line : start, json_text(column) + (is_table ? ":" : ":{"));
  });
}

/// --output may name any table that the job does not read. Other files must hold predictions.
void require_replaceable(const TrainerJob& job, const Path& file,
                         const std::vector<std::string>& columns) {
  if (!std::filesystem::exists(file)) return;
  const auto refuse_replacing = [&](const std::string& what) {
    refuse("the predictions would replace ", short_path(file), ", which ", what,
           "; name another file with --output");
  };
  if (is_same_file(file, job.paths.model) || is_same_file(file, job.paths.metrics))
    refuse_replacing("the job wrote in training");
  for (const JobInput& input : inputs_of(job.config, job.arguments)) {
    if (is_same_file(file, input.path)) refuse_replacing("is " + input.name);
    if (!lies_in_folder(file, input.path) || is_same_file(file, job.paths.predictions)) continue;
    const bool is_read = job.config.data.format == "text" && format_of(file) != Format::Tensors;
    if (is_read || (job.config.custom && !holds_predictions(file, columns)))
      refuse_replacing("is a part of " + input.name);
  }
  // A pattern or a folder of tables does not show which files the job reads.
  if (job.config.data.is_table() && !holds_predictions(file, columns))
    refuse_replacing("holds other columns, and may be the job's data");
  const bool is_named_table = !job.arguments.output.empty() && format_of(file) != Format::Tensors;
  if (!is_named_table && !holds_predictions(file, {columns[0]}))
    refuse_replacing("holds something else");
}

/// Rank 0's end: takes the columns of consecutive samples, and writes them.
class Writer {
 public:
  Writer(const TrainerJob& job, Split split, const Path& file)
      : job_(job),
        split_(split),
        path_(file),
        format_(format_of(file)),
        file_(open_to_replace(file)) {}

  /// `columns` has the samples `indices`, in rising order. Those passed over were skipped.
  void add(const Dict& columns, const List& indices) {
    if (names_.empty()) begin(columns);
    if (format_ == Format::Tensors) {
      for (const auto& [name, column] : columns) pieces_[name].push_back(column.as<at::Tensor>());
      const at::Tensor& numbers =
          pieces_[names_[0]].emplace_back(at::empty(std::ssize(indices), at::kLong));
      std::ranges::transform(indices, numbers.data_ptr<std::int64_t>(), &Value::as<std::int64_t>);
      return;
    }
    std::string text;
    for (std::int64_t row = 0; row < std::ssize(indices); ++row) {
      while (written_ < indices[row].as<std::int64_t>()) text += next_line({}, 0);
      text += next_line(columns, row);
    }
    file_.write(text);
  }

  void finish() {
    if (names_.empty()) refuse("none of the inputs can be read");
    if (format_ == Format::Tensors) {
      NamedTensors tensors;
      for (auto& [name, pieces] : pieces_)
        tensors.emplace_back(name, at::cat(std::exchange(pieces, {})));
      return save_safetensors(path_, tensors);
    }
    while (written_ < job_.task->size(split_)) file_.write(next_line({}, 0));
    file_.commit();
  }

 private:
  void begin(const Dict& columns) {
    names_ = {"input"};
    for (const auto& [name, column] : columns) names_.push_back(name);
    require_replaceable(job_, path_, names_);
    if (format_ == Format::Csv) file_.write(csv_line({names_.begin(), names_.end()}));
  }

  std::string next_line(const Dict& columns, std::int64_t row) {
    const std::optional<std::string> name = job_.task->name(split_, written_);
    Dict line{{names_[0], name ? Value(*name) : Value(written_)}};
    for (std::size_t i = 1; i < names_.size(); ++i)
      line.emplace_back(names_[i],
                        columns.empty() ? Value() : entry_at(columns[i - 1].second, row));
    ++written_;
    if (format_ == Format::JsonLines) return json_text(nested_json(line)) + "\n";
    std::vector<Cell> cells;
    cells.reserve(line.size());
    for (const auto& [key, entry] : line)
      cells.push_back(is_nested(entry) ? Cell(json_text(nested_json(entry))) : cell_of(entry));
    return csv_line(cells);
  }

  const TrainerJob& job_;
  Split split_;
  Path path_;
  Format format_;
  AtomicFile file_;  ///< Opened for tensors too, to learn early that the folder is writable.
  std::vector<std::string> names_;
  std::int64_t written_ = 0;
  std::map<std::string, std::vector<at::Tensor>> pieces_;
};

/// The columns and the indices of this rank's samples, or nothing if it has none.
Value predict_share(const TrainerJob& job, const Share& share, Format format) {
  if (share.micro_batches.empty()) return {};
  const std::optional<Autocast> autocast = job.autocast();
  Dict columns = job.task->predict(share.micro_batches[0]);
  if (share.loaded.empty()) return {};
  for (const auto& [name, column] : columns) check_column(name, column, std::ssize(share.loaded));
  std::erase_if(columns, [&](const auto& column) { return !takes(format, column.second); });
  return Dict{{"columns", std::move(columns)},
              {"indices", List(share.loaded.begin(), share.loaded.end())}};
}

}  // namespace

void predict(TrainerJob& job) {
  const Path& file = job.arguments.output.empty() ? job.paths.predictions : job.arguments.output;
  const Format format = format_of(file);
  const Split split = held_out_split(job);
  job.load_trained_weights();
  std::optional<Writer> writer;
  run_on_rank_zero(job.group, [&] {
    if (file.has_parent_path()) make_folder(file.parent_path());
    writer.emplace(job, split, file);
  });

  const Inference inference(job);
  std::int64_t predicted = 0;
  for (BatchLoader loader(job, split); !loader.empty();) {
    const Share share = loader.next();
    Value mine;
    run_on_all(job.group, [&] { mine = predict_share(job, share, format); });
    const Value all = gather(job.group, mine, {.to = 0, .indices = share.loaded});
    run_on_rank_zero(job.group, [&] {
      if (all.is_none()) return;
      const List& indices = all["indices"].as<List>();
      predicted += std::ssize(indices);
      writer->add(all["columns"].as<Dict>(), indices);
    });
  }
  run_on_rank_zero(job.group, [&] { writer->finish(); });
  const std::int64_t skipped = job.task->size(split) - predicted;
  job.console.say(concat("wrote ", counted(predicted, "prediction"), " to ", short_path(file),
                         skipped > 0 ? "; skipped " + counted(skipped, "input") : ""));
}

}  // namespace allstep::trainer
