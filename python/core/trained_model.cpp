// What allstep.load_model() reads of an output folder.

#include <ATen/ops/empty.h>

#include "python/core/tables.h"
#include "python/core/user_code.h"
#include "trainer/commands/provenance.h"
#include "trainer/config/render.h"
#include "trainer/data/dataset.h"
#include "trainer/report/output_folder.h"
#include "trainer/tasks/weights.h"

namespace allstep::python {
namespace {

using namespace py::literals;

class FinishedJob {
 public:
  explicit FinishedJob(const std::filesystem::path& folder) : paths_{folder} {
    if (!trainer::is_present(paths_.model)) {
      detail::refuse(detail::short_path(paths_.model), " does not exist; name the output.dir of a ",
                     "job that has finished");
    }
    std::optional<trainer::TrainedJob> trained = trainer::find_trained_job(folder);
    if (!trained) detail::refuse(detail::short_path(paths_.trained_job), " does not exist");
    folders_ = std::move(trained->folders);
    detail::Document document = detail::Document::parse(trained->config, trained->file);
    const bool has_task = document.find("data.format") == nullptr;
    config_ = trainer::resolve(std::move(document), has_task);
  }

  std::string config() const { return trainer::render_json(config_); }
  const std::map<std::string, std::filesystem::path>& folders() const { return folders_; }
  NamedTensors weights() const { return trainer::read_weights(paths_.model); }

  /// Empty for a task, which has no signature.
  std::string signature() const {
    return config_.custom ? "{}" : trainer::Signature::load(paths_.signature).to_json();
  }

  /// The samples that --input would give, before data.mean and data.std are applied, and
  /// the warnings about them.
  std::pair<at::Tensor, std::vector<std::string>> read(const std::filesystem::path& input,
                                                       const py::object& convert) const {
    trainer::Config config = config_;
    trainer::Signature signature = trainer::Signature::load(paths_.signature);
    config.data.mean = config.data.std = {};
    config.data.skip_bad_files = false;
    signature.mean = signature.std = {};
    trainer::DataContext context{config};
    context.convert_table = [&](const trainer::TableRequest& request) {
      return convert_table(convert, config, request, py::none());
    };
    const trainer::Dataset data =
        trainer::open_input(context, signature, input, /*labelled=*/false);
    const trainer::Part& part = data.test;
    trainer::Shape shape = signature.input;
    shape.insert(shape.begin(), part.size());
    const bool is_wide = config.train.dtype == "float64";
    const at::Tensor samples = at::empty(shape, is_wide ? at::kDouble : at::kFloat);
    for (std::int64_t i = 0, label = 0; i < part.size(); ++i) {
      const at::Tensor row = samples[i];
      const auto slot =
          is_wide ? trainer::Slot(row.data_ptr<double>()) : trainer::Slot(row.data_ptr<float>());
      part.source->read(part.row(i), std::nullopt, slot, &label);
    }
    return {samples, data.warnings};
  }

 private:
  trainer::OutputPaths paths_;
  trainer::Config config_;
  std::map<std::string, std::filesystem::path> folders_;
};

}  // namespace

void bind_trained_model(py::module_& module) {
  py::class_<FinishedJob>(module, "FinishedJob")
      .def(py::init<std::filesystem::path>(), "folder"_a)
      .def("config_json", &FinishedJob::config)
      .def("signature_json", &FinishedJob::signature)
      .def("folders", &FinishedJob::folders)
      .def("weights", &FinishedJob::weights)
      .def("read", &FinishedJob::read, "input"_a, "convert_table"_a);
}

}  // namespace allstep::python
