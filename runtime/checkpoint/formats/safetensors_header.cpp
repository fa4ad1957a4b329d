#include "runtime/checkpoint/formats/safetensors_header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <tuple>
#include <utility>

#include "common/file_kind.h"
#include "common/text.h"
#include "runtime/checkpoint/formats/json.h"

namespace allstep::detail {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kLongestHeader = 100'000'000;
constexpr std::size_t kMostDimensions = 64;
/// A tensor takes ten times the memory of its entry.
constexpr std::size_t kMostEntries = 500'000;

std::uint64_t width_of(std::string_view dtype) {
  constexpr std::array<std::pair<std::string_view, int>, 19> kWidths{{{"BOOL", 1},
                                                                      {"U8", 1},
                                                                      {"I8", 1},
                                                                      {"F8_E4M3", 1},
                                                                      {"F8_E5M2", 1},
                                                                      {"F8_E4M3FNUZ", 1},
                                                                      {"F8_E5M2FNUZ", 1},
                                                                      {"F8_E8M0", 1},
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

void check_counts(const SafetensorsHeader& header) {
  if (std::max(header.entries.size(), header.metadata.size()) <= kMostEntries) return;
  throw Error(concat("it has more than ", kMostEntries, " tensors or keys of metadata"));
}

void check_length(std::uint64_t length) {
  if (length <= kLongestHeader) return;
  throw Error(concat("its header has ", length, " bytes, and the limit is ", kLongestHeader));
}

SafetensorsHeader::Entry read_entry(const std::string& name, const json& fields,
                                    std::uint64_t data_begin) {
  if (!fields.is_object()) throw Error("it describes no tensor");
  SafetensorsHeader::Entry entry{name, field_of(fields, "dtype", json::value_t::string),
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

SafetensorsHeader read_header(std::string_view text) {
  SafetensorsHeader header;
  const json all = parse_json(text);
  for (const auto& [name, fields] : all.get_ref<const json::object_t&>()) {
    try {
      if (name != "__metadata__") {
        header.entries.push_back(read_entry(name, fields, kLengthBytes + text.size()));
      } else if (fields.is_object()) {
        if (!std::ranges::all_of(fields, &json::is_string))
          throw Error("it holds something else than strings");
        fields.get_to(header.metadata);
      }
    } catch (const Error& error) {
      throw Error(concat(name.substr(0, 200), ": ", error.what()));
    }
  }
  check_counts(header);
  return header;
}

[[noreturn]] void throw_other_kind(std::string_view file) {
  if (file.empty()) throw Error("it is empty; download or copy it again");
  const auto kind = kind_of_file(file);
  throw Error(concat("it is no safetensors file", kind ? concat(", but ", *kind) : "",
                     ". To convert weights, load them in Python and save the state dict with "
                     "safetensors.torch.save_file()"));
}

/// The length of the header's JSON.
std::uint64_t header_length(std::string_view file) {
  if (file.size() <= kLengthBytes || file[kLengthBytes] != '{') throw_other_kind(file);
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  check_length(length);
  if (length > file.size() - kLengthBytes) throw Error("it is cut off within its header");
  return length;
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
  const std::uint64_t length = header_length(file);
  SafetensorsHeader header = read_header(file.substr(kLengthBytes, length));
  std::ranges::sort(header.entries, {}, [](const SafetensorsHeader::Entry& entry) {
    return std::tie(entry.begin, entry.bytes, entry.name);
  });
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
  check_counts(header);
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
  check_length(length);
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace allstep::detail
