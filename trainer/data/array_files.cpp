#include "trainer/data/array_files.h"

#include <algorithm>
#include <array>

#include "trainer/data/array_catalogue.h"
#include "trainer/data/formats.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

/// QMNIST has eight numbers for each image, of which the class is the first.
Array without_qmnist_extras(Array labels) {
  constexpr std::int64_t kColumns = 8;
  if (labels.row_shape() != Shape{kColumns} || labels.type().kind != 'i') return labels;
  std::vector<double> classes(labels.rows());
  std::array<double, kColumns> row{};
  for (std::int64_t i = 0; i < labels.rows(); ++i) {
    labels.read(i, 1, row.data());
    classes[i] = row[0];
  }
  std::string content(reinterpret_cast<const char*>(classes.data()),
                      classes.size() * sizeof(double));
  return {labels.name(),
          Bytes(std::move(content)).made_from(labels.file()),
          {{'f', sizeof(double)}, {labels.rows()}}};
}

/// Finds the files of a part by our names and MNIST's: train_x.npy, t10k-images-idx3-ubyte.gz.
class Finder {
 public:
  explicit Finder(const DataContext& context)
      : context_(context), npy_(context.config.data.format == "npy") {}

  /// The file of a part's inputs. Empty if there is no such folder, or it has no such part.
  Path inputs_in(const Path& folder, const PartNames& part) const {
    Path found;
    if (!is_folder(folder)) return found;
    for (const auto& entry : list_folder(folder)) {
      const std::string name = lower_case(entry.path().filename());
      const auto matches = [&](const std::string& word) {
        return npy_ ? name == word + "_x.npy" : name.find(word + "-images") != std::string::npos;
      };
      if (is_folder(entry.path()) || std::ranges::none_of(part, matches)) continue;
      if (found.empty()) {
        found = entry.path();
      } else if (!name.ends_with(".gz") || found.extension() == ".gz") {
        refuse(short_path(folder), " holds both ", found.filename().string(), " and ",
               entry.path().filename().string(), "; keep one data set in a folder");
      }
    }
    return found;
  }

  std::string example(const std::string& part) const {
    return npy_ ? part + "_x.npy"
                : concat(part == "test" ? "t10k" : part, "-images-idx3-ubyte, plain or .gz");
  }

  /// The file of the targets that belong to `inputs`. Empty if its name does not tell.
  Path targets_beside(const Path& inputs) const {
    using Change = std::pair<std::string_view, std::string_view>;
    std::string name = inputs.filename();
    for (const auto& [from, to] : {Change("x.npy", "y.npy"),
                                   {"X.npy", "y.npy"},
                                   {"-images", "-labels"},
                                   {"idx3", "idx1"},
                                   {".gz", ""}}) {
      if (const std::size_t at = name.rfind(from); at != std::string::npos)
        name.replace(at, from.size(), to);
    }
    if (inputs.filename() == name || inputs.filename() == name + ".gz") return {};
    const std::string qmnist = detail::replace_all(name, "idx1-ubyte", "idx2-int");
    for (const std::string& other : {name, name + ".gz", qmnist, qmnist + ".gz"}) {
      if (!npy_ && is_present(inputs.parent_path() / other)) return inputs.parent_path() / other;
    }
    return inputs.parent_path() / name;
  }

  Arrays open(const Path& inputs, bool labelled) const {
    Arrays arrays{open_array(inputs), std::nullopt};
    if (!labelled) return arrays;
    const Path file = targets_beside(inputs);
    if (file.empty()) {
      refuse("the name of ", short_path(inputs), " does not tell where its labels are; call it ",
             example("test"));
    }
    const bool qmnist = context_.config.data.target == "class" &&
                        detail::contains(file.filename().native(), "idx2-int");
    arrays.targets = qmnist ? without_qmnist_extras(open_array(file)) : open_array(file);
    return arrays;
  }

  std::optional<Arrays> open_part(const Path& folder, const PartNames& names) const {
    if (const Path file = inputs_in(folder, names); !file.empty()) return open(file, true);
    if (const Path targets = folder / (names.front() + "_y.npy"); is_present(targets))
      refuse(short_path(targets), " has no ", example(names.front()), " beside it");
    return std::nullopt;
  }

 private:
  Array open_array(const Path& file) const {
    return npy_ ? parse_npy(short_path(file), Bytes::map(file))
                : open_idx(file, context_.unpack_folder);
  }

  const DataContext& context_;
  bool npy_;
};

}  // namespace

ArrayParts find_arrays(const DataContext& context) {
  const Config& config = context.config;
  const Path& path = config.data.path;
  const Finder finder(context);
  if (const Path inputs = finder.inputs_in(path, kTrainNames); !inputs.empty()) {
    return {finder.open(inputs, true), finder.open_part(path, kValidationNames),
            finder.open_part(path, kTestNames)};
  }
  const std::string subject = config.document.origin("data.path") + ": data.path";
  const ArrayCatalogue catalogue(is_folder(path) ? files_in(path) : std::vector{path},
                                 context.unpack_folder);
  if (config.data.format != "npy" || catalogue.empty()) {
    refuse(subject, " must be ", config.data.format == "npy" ? "a .npz file or " : "",
           "a folder with ", finder.example("train"), ", and ", short_path(path), " is not",
           catalogue.empty() ? "" : R"(; for .npy and .npz files, set data.format = "npy")");
  }
  std::optional<Arrays> train = catalogue.open(&kTrainNames, true);
  if (!train) train = catalogue.open(nullptr, true);
  if (!train) {
    refuse(subject, " has ", catalogue.contents(), ", but no name tells which are the training ",
           "inputs and targets; call them train_x and train_y");
  }
  return {std::move(*train), catalogue.open(&kValidationNames, true),
          catalogue.open(&kTestNames, true)};
}

Arrays find_arrays(const DataContext& context, const Path& path, bool labelled) {
  const Finder finder(context);
  const bool npy = context.config.data.format == "npy";
  if (is_folder(path)) {
    if (const Path inputs = finder.inputs_in(path, kTestNames); !inputs.empty())
      return finder.open(inputs, labelled);
    const ArrayCatalogue catalogue(npy ? files_in(path) : std::vector<Path>(),
                                   context.unpack_folder);
    if (auto arrays = catalogue.open(&kTestNames, labelled)) return std::move(*arrays);
    refuse(short_path(path), " has no ", finder.example("test"), "; name the file itself");
  }
  const std::vector<Path> files = labelled ? with_its_targets(path) : std::vector{path};
  const bool paired = files.size() > 1 && !is_present(finder.targets_beside(path));
  if (!npy || (lower_case(path.extension()) != ".npz" && !paired))
    return finder.open(path, labelled);

  const ArrayCatalogue catalogue(files, context.unpack_folder);
  for (const PartNames* part :
       {&kTestNames, static_cast<const PartNames*>(nullptr), &kValidationNames, &kTrainNames}) {
    if (auto arrays = catalogue.open(part, labelled)) return std::move(*arrays);
  }
  if (!labelled && catalogue.size() == 1) return {catalogue.open_first(), std::nullopt};
  refuse("--input has ", catalogue.contents(), ", but no name tells which are the inputs",
         labelled ? " and targets; call them x and y" : "; call them x");
}

}  // namespace allstep::trainer
