#include "runtime/checkpoint/formats/safetensors_header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "common/text.h"
#include "runtime/checkpoint/formats/json.h"

namespace allstep::detail {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kLongestHeader = 100'000'000;
constexpr std::size_t kMostDimensions = 64;

std::uint64_t width_of(std::string_view dtype) {
  constexpr std::array<std::pair<std::string_view, int>, 18> kWidths{{{"BOOL", 1},
                                                                      {"U8", 1},
                                                                      {"I8", 1},
                                                                      {"F8_E4M3", 1},
                                                                      {"F8_E5M2", 1},
                                                                      {"F8_E4M3FNUZ", 1},
                                                                      {"F8_E5M2FNUZ", 1},
                                                                      {"I16", 2},
                                                                      {"U16", 2},
                                                                      {"F16", 2},
                                                                      {"BF16", 2},
                                                                      {"I32", 4},
                                                                      {"U32", 4},
                                                                      {"F32", 4},
                                                                      {"I64", 8},
                                                                      {"U64", 8},
                                                                      {"F64", 8},
                                                                      {"C64", 8}}};
  for (const auto& [name, width] : kWidths) {
    if (name == dtype) return width;
  }
  throw Error(concat("the type ", dtype.substr(0, 32), " is not known"));
}

SafetensorsHeader::Entry parse_entry(const std::string& name, const json& fields,
                                     std::uint64_t data_begin) {
  SafetensorsHeader::Entry entry{
      name, field_of(fields, "dtype", json::value_t::string).get<std::string>(),
      counts_of(fields, "shape")};
  entry.bytes = count_elements(entry.shape) * width_of(entry.dtype);
  const std::vector<std::int64_t> offsets = counts_of(fields, "data_offsets");
  if (offsets.size() != 2 || offsets[1] < offsets[0] ||
      static_cast<std::uint64_t>(offsets[1] - offsets[0]) != entry.bytes) {
    throw Error(concat("its offsets do not span the ", entry.bytes, " bytes that its shape needs"));
  }
  entry.begin = data_begin + offsets[0];
  return entry;
}

}  // namespace

std::int64_t count_elements(const std::vector<std::int64_t>& shape) {
  if (shape.size() > kMostDimensions) throw Error("it has more than 64 dimensions");
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size > (std::int64_t{1} << 60) / count) throw Error("its shape is too large");
    count *= std::max<std::int64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : count;
}

SafetensorsHeader parse_safetensors(std::string_view file) {
  if (file.starts_with("PK\3\4") && file.substr(std::min(file.size(), kLengthBytes), 1) != "{") {
    throw Error("it is a zip archive, as torch.save() writes, and no safetensors file");
  }
  if (file.size() <= kLengthBytes || file[kLengthBytes] != '{') {
    throw Error("it is no safetensors file");
  }
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > kLongestHeader) {
    throw Error(concat("its header has ", length, " bytes, and the limit is ", kLongestHeader));
  }
  if (length > file.size() - kLengthBytes) throw Error("it is cut off within its header");

  SafetensorsHeader header;
  const json fields = parse_json(file.substr(kLengthBytes, length));
  for (const auto& [name, field] : fields.get_ref<const json::object_t&>()) {
    try {
      if (name != "__metadata__") {
        header.entries.push_back(parse_entry(name, field, kLengthBytes + length));
      } else if (field.is_object()) {
        for (const auto& [key, text] : field.get_ref<const json::object_t&>()) {
          if (!text.is_string()) throw Error("it holds something else than strings");
          header.metadata[key] = text.get<std::string>();
        }
      }
    } catch (const Error& error) {
      throw Error(concat(name.substr(0, 200), ": ", error.what()));
    }
  }

  std::ranges::stable_sort(header.entries, {},
                           [](const auto& entry) { return std::pair(entry.begin, entry.bytes); });
  std::uint64_t end = kLengthBytes + length;
  for (const auto& entry : header.entries) {
    if (entry.begin != end) throw Error(concat("there is a gap or overlap before ", entry.name));
    if (entry.bytes > file.size() - end) throw Error(concat("it is cut off within ", entry.name));
    end += entry.bytes;
  }
  if (end != file.size()) throw Error(concat(file.size() - end, " bytes follow its last tensor"));
  return header;
}

std::string render_safetensors(const SafetensorsHeader& header) {
  json fields = {{"__metadata__", header.metadata}};
  std::uint64_t end = 0;
  for (const auto& entry : header.entries) {
    if (fields.contains(entry.name)) throw Error(concat("the name ", entry.name, " is taken"));
    fields[entry.name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {end, end + entry.bytes}}};
    end += entry.bytes;
  }
  std::string text;
  try {
    text = fields.dump();
  } catch (const json::type_error&) {
    throw Error("the name of a tensor is not UTF-8");
  }
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace allstep::detail
