#include "runtime/checkpoint/formats/manifest.h"

#include "common/checksum.h"
#include "common/text.h"
#include "runtime/checkpoint/formats/json.h"

namespace allstep::detail {
namespace {

using nlohmann::json;

constexpr std::string_view kFormat = "allstep checkpoint";
constexpr std::size_t kLongest = 100'000'000;
/// The last key of a manifest. Its value is the checksum of all the text before it.
constexpr std::string_view kSealKey = "\"manifest_crc32\"";

}  // namespace

std::string rank_file_name(std::size_t rank) { return concat("rank-", rank, ".safetensors"); }

std::string render_manifest(const Manifest& manifest) {
  json files = json::array();
  for (const auto& [bytes, crc32] : manifest.files) {
    files.push_back({{"name", rank_file_name(files.size())}, {"bytes", bytes}, {"crc32", crc32}});
  }
  std::string text = "{\n";
  const auto add = [&](const char* key, const json& value) {
    text += concat('"', key, "\": ", value.dump(), ",\n");
  };
  add("format", kFormat);
  add("version", kCheckpointVersion);
  add("step", manifest.step);
  add("score", manifest.score ? json(*manifest.score) : json());
  add("files", files);
  add("values", manifest.values);
  text += concat(kSealKey, ": ", checksum(text), "\n}\n");
  if (text.size() > kLongest) {
    throw Error("the tracked values exceed 100 MB: keep large state in tensors");
  }
  return text;
}

Manifest parse_manifest(std::string_view text) {
  if (text.size() > kLongest) throw Error("it is larger than 100 MB");
  const json fields = parse_json(text);
  if (field_of(fields, "format", json::value_t::string).get<std::string>() != kFormat) {
    throw Error("it is not from allstep");
  }
  if (count_of(fields, "manifest_crc32") != checksum(text.substr(0, text.rfind(kSealKey)))) {
    throw Error("its checksum is wrong");
  }
  if (const std::int64_t version = count_of(fields, "version"); version != kCheckpointVersion) {
    throw NewerFormat(concat("it has format version ", version,
                             ", and this release of allstep reads ", kCheckpointVersion,
                             ": upgrade allstep"));
  }

  Manifest manifest{.step = count_of(fields, "step")};
  manifest.values = field_of(fields, "values", json::value_t::object);
  if (const auto score = fields.find("score"); score != fields.end() && score->is_number()) {
    manifest.score = score->get<double>();
  }
  for (const json& file : field_of(fields, "files", json::value_t::array)) {
    // Names are fixed, so that a manifest cannot point outside its folder.
    if (field_of(file, "name", json::value_t::string) != rank_file_name(manifest.files.size())) {
      throw Error("it lists an unexpected file");
    }
    manifest.files.push_back({static_cast<std::uint64_t>(count_of(file, "bytes")),
                              static_cast<std::uint32_t>(count_of(file, "crc32"))});
  }
  if (manifest.files.empty()) throw Error("it lists no files");
  return manifest;
}

}  // namespace allstep::detail
