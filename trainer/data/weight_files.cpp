#include "trainer/data/weight_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/file_kind.h"
#include "common/hash.h"
#include "trainer/data/bytes.h"
#include "trainer/data/formats.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

constexpr std::string_view kWhole = "model.safetensors";
constexpr std::string_view kIndex = "model.safetensors.index.json";
constexpr std::string_view kConvertWeights =
    "Load the model in Python, and save it with save_pretrained() or "
    "safetensors.torch.save_model().";

/// Whether a name is like model-00001-of-00003.safetensors, and not the only one of its set.
bool is_shard(std::string_view name) {
  constexpr std::string_view kExtension = ".safetensors";
  const std::size_t of = name.rfind("-of-");
  if (of == std::string_view::npos || !name.ends_with(kExtension)) return false;
  const std::string_view count = name.substr(of + 4, name.size() - kExtension.size() - of - 4);
  return count.size() >= 5 && detail::to_number<int>(count).value_or(0) > 1;
}

bool is_pickled_weights(const std::string& name) {
  const Path extension = Path(name).extension();
  return (extension == ".bin" && name != "training_args.bin") || extension == ".pt" ||
         extension == ".pth" || extension == ".ckpt";
}

Path weights_in(const Path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : list_folder(folder)) names.push_back(entry.path().filename());
  const auto those = [&](const auto& fits) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found), fits);
    return found;
  };
  // transformers tries the two names in this order.
  for (const std::string_view name : {kWhole, kIndex}) {
    if (std::ranges::count(names, name) > 0) return folder / name;
  }
  // Other libraries put a word in front, as in diffusion_pytorch_model.safetensors.
  const auto models = those(
      [](const std::string& name) { return name.ends_with(kWhole) || name.ends_with(kIndex); });
  if (models.size() == 1) return folder / models[0];

  const std::string name = short_path(folder);
  if (const auto shards = those(is_shard); models.empty() && !shards.empty())
    refuse(name, " has the shards ", some_of(shards), ", but not their ", kIndex);
  const auto others = those([](const std::string& file) {
    return file.ends_with(".safetensors") || file.ends_with(kIndex);
  });
  if (const auto pickles = those(is_pickled_weights); others.empty() && !pickles.empty()) {
    refuse(name, " has its weights only as a pickle, ", some_of(pickles), ", and no ", kWhole,
           ".\n", kConvertWeights);
  }
  refuse(name, " is a folder, but no checkpoint, and has no ", kWhole, ". Name ",
         !others.empty()                   ? "a file in it: " + some_of(others)
         : is_folder(folder / "snapshots") ? "a folder in its snapshots/"
                                           : "a .safetensors file, or a folder such as "
                                             "checkpoints/step-000000500",
         ".");
}

}  // namespace

WeightFiles::WeightFiles(const Path& path) : file_(is_folder(path) ? weights_in(path) : path) {
  if (lower_case(file_.extension()) == ".json") {
    read_index();
  } else if (is_shard(file_.filename().native())) {
    refuse(short_path(file_), " is only one shard of the weights; name its folder, or its ",
           kIndex);
  }
}

void WeightFiles::read_index() {
  const std::string name = short_path(file_);
  const std::string text = read_text(file_, 256 << 20);
  const auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) {
    if (detail::trim(text).starts_with('{')) refuse(name, " is cut off or damaged: it is no JSON");
    detail::refuse_kind(name, text, "an index of shards");
  }
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object() || map->empty())
    refuse(name, R"( is not an index of shards: it has no "weight_map"; name its folder instead)");
  for (const auto& [tensor, value] : map->get_ref<const nlohmann::json::object_t&>()) {
    const Path shard = value.is_string() ? value.get<std::string>() : "";
    if (shard.empty() || shard.is_absolute() || *shard.lexically_normal().begin() == "..")
      refuse(name, " is damaged: it puts ", tensor, " into no file of its folder");
    if (is_pickled_weights(shard))
      refuse(name, " lists shards that are pickles, such as ", shard.string(), ".\n",
             kConvertWeights);
    shards_[file_.parent_path() / shard].insert(tensor);
  }
  std::vector<std::string> missing;
  for (const auto& [shard, tensors] : shards_) {
    std::error_code error;
    if (!std::filesystem::exists(shard, error)) missing.push_back(shard.filename());
  }
  if (missing.empty()) return;
  refuse(name, " lists ", counted(std::ssize(shards_), "shard"), ", but ", some_of(missing),
         missing.size() == 1 ? " is" : " are", " missing beside it");
}

std::vector<Path> WeightFiles::files() const {
  if (shards_.empty()) return {file_};
  std::vector<Path> files;
  files.reserve(shards_.size());
  for (const auto& [shard, tensors] : shards_) files.push_back(shard);
  return files;
}

void WeightFiles::check_names(const Path& file, const std::set<std::string>& names) const {
  if (shards_.empty()) return;
  const std::set<std::string>& listed = shards_.at(file);
  const auto [found, wanted] = std::ranges::mismatch(names, listed);
  if (found == names.end() && wanted == listed.end()) return;
  const bool lacks = found == names.end() || (wanted != listed.end() && *wanted < *found);
  refuse("the shard ", short_path(file), lacks ? " lacks " : " has ", lacks ? *wanted : *found,
         ", which ", file_.filename().string(), lacks ? " puts" : " does not put",
         " there; they may be of different versions of the model");
}

std::uint64_t WeightFiles::fingerprint() const {
  if (shards_.empty()) return trainer::fingerprint(Bytes::map(file_).view());
  std::uint64_t hash = 0;
  for (const auto& [shard, tensors] : shards_) {
    hash = detail::mix(hash, trainer::fingerprint(Bytes::map(shard).view()));
  }
  return hash;
}

}  // namespace allstep::trainer
