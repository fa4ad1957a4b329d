// What the trainer asks of Python. The other half is allstep/_trainer/main.py.

#include <cstring>

#include "common/hash.h"
#include "python/core/tables.h"
#include "python/core/user_code.h"
#include "trainer/commands/worker.h"
#include "trainer/loop/job.h"
#include "trainer/tasks/foreign.h"

namespace allstep::python {
namespace {

using namespace py::literals;
using trainer::TrainerJob;

/// Indexed by Split.
constexpr std::array kSplits{"train", "validation", "test"};

const char* name_of(Split split) { return kSplits.at(static_cast<std::size_t>(split)); }

at::Tensor tensor_or_none(const py::object& object) {
  return object.is_none() ? at::Tensor() : object.cast<at::Tensor>();
}

struct TaskSettings {
  TrainerJob& job;

  /// Asking for a table marks all of its keys as used.
  bool has(const std::string& key) const {
    bool found = job.context.settings.has(key);
    const std::string prefix = detail::canonical_key("task." + key) + ".";
    for (const auto& [name, entry] : job.config.document.entries()) {
      if (name.starts_with(prefix)) found = job.context.settings.has(name.substr(5));
    }
    return found;
  }

  py::object read(const std::string& key, const std::string& kind) const {
    Settings& settings = job.context.settings;
    if (kind == "bool") return py::cast(settings.get<bool>(key));
    if (kind == "int") return py::cast(settings.get<std::int64_t>(key));
    if (kind == "float") return py::cast(settings.get<double>(key));
    if (kind == "str") return from_value(settings.get<std::string>(key));
    if (kind == "path") return py::cast(settings.get<std::filesystem::path>(key));
    if (!has(key)) settings.get<std::string>(key);  // Throws: the key is missing.
    return from_entry(*job.config.document.find_table(detail::canonical_key("task." + key)));
  }
};

/// An allstep._trainer.runner.TaskRunner.
class PythonTask : public trainer::ForeignTask {
 public:
  PythonTask(const py::object& runner, InPython in_python)
      : in_python_(std::move(in_python)), runner_(runner) {
    for (std::size_t i = 0; i < kSplits.size(); ++i) {
      sizes_[i] = runner.attr("size")(kSplits[i]).cast<std::int64_t>();
      streams_[i] = runner.attr("is_stream")(kSplits[i]).cast<bool>();
    }
  }

  std::shared_ptr<torch::nn::Module> build_model() override {
    return in_python_([&] {
      model_.emplace(runner_->attr("build_model")(), in_python_);
      collective_ = runner_->attr("collective")().cast<bool>();
      return model_->proxy();
    });
  }

  std::int64_t size(Split split) const override { return sizes_[static_cast<std::size_t>(split)]; }
  bool is_stream(Split split) const override { return streams_[static_cast<std::size_t>(split)]; }
  bool collective() const override { return collective_; }

  at::Tensor costs() const override {
    return in_python_([&] { return tensor_or_none(runner_->attr("costs")()); });
  }

  Batch load(const Selection& selection) const override {
    return in_python_([&] {
      const py::object loaded = runner_->attr("load")(name_of(selection.split), selection.indices,
                                                      selection.seeds, selection.epoch);
      return Batch{.data = to_value(runner_->attr("tensors_to_move")(loaded)),
                   .weights = loaded.attr("weights").cast<std::vector<double>>(),
                   .skipped = loaded.attr("skipped").cast<std::map<std::int64_t, std::string>>(),
                   .extra = SharedObject(loaded)};
    });
  }

  Outcome compute(const Batch& batch) override {
    return in_python_([&] {
      const py::tuple result = run("compute", batch);
      Outcome outcome{.losses = result[0].cast<std::vector<at::Tensor>>(),
                      .names = result[2].cast<std::vector<std::string>>(),
                      .outputs = tensor_or_none(result[3]),
                      .targets = tensor_or_none(result[4])};
      for (auto& [name, mean, weight] :
           result[1].cast<std::vector<std::tuple<std::string, at::Tensor, double>>>()) {
        outcome.metrics.push_back({std::move(name), std::move(mean), weight});
      }
      return outcome;
    });
  }

  Dict predict(const Batch& batch) override {
    return in_python_([&] { return Dict(to_value(run("predict", batch)).as<Dict>()); });
  }

  std::optional<std::string> name(Split split, std::int64_t index) const override {
    const Value text =
        in_python_([&] { return to_value(runner_->attr("name")(name_of(split), index)); });
    return text.is_none() ? std::nullopt : std::optional(text.as<std::string>());
  }

  std::string fingerprint() const override {
    const Value text = in_python_([&] { return to_value(runner_->attr("fingerprint")()); });
    return text.is_none() ? Task::fingerprint() : text.as<std::string>();
  }

  void save_with_model(const std::filesystem::path& folder) const override {
    in_python_([&] { runner_->attr("save_with_model")(folder); });
  }

 private:
  py::object run(const char* method, const Batch& batch) const {
    return model_->run(
        runner_->attr(method),
        py::make_tuple(*std::any_cast<const SharedObject&>(batch.extra), from_value(batch.data)));
  }

  InPython in_python_;
  SharedObject runner_;
  std::optional<PythonModel> model_;
  std::array<std::int64_t, kSplits.size()> sizes_{};
  std::array<bool, kSplits.size()> streams_{};
  bool collective_ = false;
};

/// An allstep._trainer.tokenizer.Tokenizer.
class PythonTokenizer : public trainer::ForeignTokenizer {
 public:
  PythonTokenizer(const py::object& tokenizer, InPython in_python)
      : in_python_(std::move(in_python)),
        tokenizer_(tokenizer),
        size_(tokenizer.attr("size").cast<std::int64_t>()),
        fingerprint_(detail::stable_hash(tokenizer.attr("definition")().cast<std::string>())),
        special_(tokenizer.attr("special").cast<std::set<std::int64_t>>()) {}

  std::vector<std::vector<std::int64_t>> encode(
      std::span<const std::string_view> texts) const override {
    return in_python_([&] {
      py::list pieces;
      for (const std::string_view text : texts) pieces.append(py::bytes(text.data(), text.size()));
      std::vector<std::vector<std::int64_t>> all;
      all.reserve(texts.size());
      for (const py::handle packed : tokenizer_->attr("encode")(pieces)) {
        const auto bytes = packed.cast<std::string_view>();
        auto& ids = all.emplace_back(bytes.size() / sizeof(std::int64_t));
        if (!ids.empty()) std::memcpy(ids.data(), bytes.data(), bytes.size());
      }
      return all;
    });
  }

  std::string decode(std::span<const std::int64_t> ids) const override {
    return in_python_([&] {
      return tokenizer_->attr("decode")(std::vector(ids.begin(), ids.end())).cast<std::string>();
    });
  }

  const py::object& object() const { return *tokenizer_; }
  std::int64_t size() const override { return size_; }
  std::uint64_t fingerprint() const override { return fingerprint_; }
  bool is_special(std::int64_t id) const override { return special_.contains(id); }

 private:
  InPython in_python_;
  SharedObject tokenizer_;
  std::int64_t size_;
  std::uint64_t fingerprint_;
  std::set<std::int64_t> special_;
};

/// Works through an allstep._trainer.main.Callbacks.
class PythonInterpreter : public trainer::Interpreter {
 public:
  explicit PythonInterpreter(const py::object& callbacks)
      : in_python_(callbacks.attr("explain")), callbacks_(callbacks) {}

  trainer::Network make_network(const TrainerJob& job,
                                const trainer::Signature& signature) const override {
    return in_python_([&] {
      const trainer::Config& config = job.config;
      const auto arguments = config.document.find_table("model.arguments");
      const bool takes_mask = config.data.reads_tokens() && !config.data.predicts_tokens();
      const py::object made = callbacks_->attr("make_network")(
          key(job, "model.python", config.model.python),
          arguments ? from_entry(*arguments) : py::dict(), placement(job), signature.input,
          config.data.reads_tokens(), takes_mask);
      const PythonModel model(made, in_python_);
      const auto forward = [this, model,
                            logits = SharedObject(made.attr("logits"))](const at::Tensor& inputs) {
        return in_python_([&] { return model.run(*logits, py::cast(inputs)).cast<at::Tensor>(); });
      };
      trainer::Network network{model.proxy(), forward, made.attr("collective").cast<bool>()};
      if (!takes_mask) return network;
      network.masked = [this, model, logits = SharedObject(made.attr("masked_logits"))](
                           const at::Tensor& tokens, const at::Tensor& mask) {
        return in_python_(
            [&] { return model.run(*logits, py::make_tuple(tokens, mask)).cast<at::Tensor>(); });
      };
      return network;
    });
  }

  std::unique_ptr<Task> make_task(TrainerJob& job) const override {
    return in_python_([&] {
      const std::filesystem::path& input = job.context.input;
      return std::make_unique<PythonTask>(
          callbacks_->attr("make_task")(
              key(job, "task.program", job.config.program), placement(job), TaskSettings{job},
              input.empty() ? std::nullopt : std::optional(input), job.loader_threads()),
          in_python_);
    });
  }

  std::shared_ptr<const trainer::ForeignTokenizer> open_tokenizer(
      const TrainerJob& job) const override {
    return in_python_([&] {
      return std::make_shared<PythonTokenizer>(
          callbacks_->attr("open_tokenizer")(key(job, "data.tokenizer", job.config.data.tokenizer)),
          in_python_);
    });
  }

  trainer::ConvertedTable convert_table(const TrainerJob& job, const trainer::TableRequest& request,
                                        const trainer::ForeignTokenizer* tokenizer) const override {
    return in_python_([&] {
      const auto* own = dynamic_cast<const PythonTokenizer*>(tokenizer);
      return python::convert_table(callbacks_->attr("convert_table"), job.config, request,
                                   own ? own->object() : py::none());
    });
  }

  std::string suggest_table_job(const std::filesystem::path& table, const std::string& label,
                                const std::string& decimal) const override {
    return in_python_([&] {
      return callbacks_->attr("suggest_table_job")(table, from_value(label), from_value(decimal))
          .cast<std::string>();
    });
  }

  void throw_from_backward() const override {
    in_python_([] {
      if (PyErr_Occurred() != nullptr) throw py::error_already_set();
    });
  }

 private:
  py::object key(const TrainerJob& job, const std::string& name, const std::string& value) const {
    const detail::Entry* entry = job.config.document.find(name);
    return callbacks_->attr("make_key")(name, from_value(value), from_value(entry->origin),
                                        entry->folder);
  }

  py::object placement(const TrainerJob& job) const {
    return callbacks_->attr("make_placement")(job.group, job.config.train.dtype,
                                              job.config.train.seed);
  }

  InPython in_python_;
  SharedObject callbacks_;
};

int run_trainer(const std::vector<std::string>& arguments, const py::object& callbacks) {
  std::vector<const char*> words;
  words.reserve(arguments.size());
  for (const std::string& word : arguments) words.push_back(word.c_str());
  const PythonInterpreter interpreter(callbacks);
  const py::gil_scoped_release released;
  return trainer::run_built_in(static_cast<int>(words.size()), words.data(), &interpreter);
}

}  // namespace

void bind_trainer(py::module_& module) {
  bind_trained_model(module);
  py::class_<TaskSettings>(module, "TaskSettings")
      .def("has", &TaskSettings::has)
      .def("read", &TaskSettings::read);
  module.def("run_trainer", run_trainer, "arguments"_a, "callbacks"_a);
}

}  // namespace allstep::python
