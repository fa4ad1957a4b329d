#include "runtime/checkpoint/formats/safetensors_header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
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

/// Takes a header's JSON as it is parsed, since a tree of it would be twenty times its size.
class HeaderReader final : public json::json_sax_t {
 public:
  HeaderReader(SafetensorsHeader& header, std::uint64_t data_begin)
      : header_(header), data_begin_(data_begin) {}

  bool null() override { return other_value(); }
  bool boolean(bool /*flag*/) override { return other_value(); }
  bool number_integer(std::int64_t /*number*/) override { return other_value(); }
  bool number_float(double /*number*/, const std::string& /*text*/) override {
    return other_value();
  }
  bool binary(binary_t& /*bytes*/) override { return other_value(); }

  bool number_unsigned(std::uint64_t number) override {
    if (sizes_ == nullptr || number > INT64_MAX) return other_value();
    if (sizes_->size() == kMostDimensions) refuse("it has more than 64 dimensions");
    sizes_->push_back(static_cast<std::int64_t>(number));
    return true;
  }

  bool string(std::string& text) override {
    if (depth_ != kFieldDepth || !in_object_) return other_value();
    if (is_metadata()) {
      header_.metadata[std::move(field_)] = std::move(text);
      check_counts(header_);
    } else if (field_ == "dtype") {
      dtype_ = std::move(text);
    }
    return true;
  }

  bool key(std::string& text) override {
    if (depth_ == kEntryDepth)
      name_ = std::move(text);
    else if (depth_ == kFieldDepth)
      field_ = std::move(text);
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    if (depth_ == kEntryDepth) in_object_ = true;
    if (depth_ > kEntryDepth) other_value();
    return descend();
  }

  bool end_object() override {
    if (--depth_ != kEntryDepth) return true;
    in_object_ = false;
    if (!is_metadata()) add_entry();
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (depth_ > kEntryDepth) other_value();
    if (depth_ == kFieldDepth && in_object_) {
      if (field_ == "shape") sizes_ = &shape_.emplace();
      if (field_ == "data_offsets") sizes_ = &offsets_.emplace();
    }
    return descend();
  }

  bool end_array() override {
    sizes_ = nullptr;
    return --depth_ != kEntryDepth || other_value();
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const json::exception& /*error*/) override {
    return false;
  }

 private:
  static constexpr int kEntryDepth = 1;
  static constexpr int kFieldDepth = 2;

  bool is_metadata() const { return name_ == "__metadata__"; }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw Error(concat(name_.substr(0, 200), ": ", problem));
  }

  bool descend() {
    if (++depth_ > kDeepestJson) throw Error("its JSON is nested more than 256 levels deep");
    return true;
  }

  /// Passes over a value of no use, if it may stand here.
  bool other_value() const {
    if (sizes_ != nullptr) refuse("a size is negative, too large or no whole number");
    if (is_metadata() && in_object_) refuse("it holds something else than strings");
    if (!is_metadata() && depth_ == kEntryDepth) refuse("it describes no tensor");
    return true;
  }

  template <typename Field>
  Field take(std::optional<Field>& field, const char* key) {
    if (!field) refuse(concat('"', key, "\" is missing or has the wrong type"));
    return *std::exchange(field, std::nullopt);
  }

  void add_entry() {
    SafetensorsHeader::Entry entry{{}, take(dtype_, "dtype"), take(shape_, "shape")};
    const std::vector<std::int64_t> offsets = take(offsets_, "data_offsets");
    try {
      entry.bytes = count_elements(entry.shape) * width_of(entry.dtype);
    } catch (const Error& error) {
      refuse(error.what());
    }
    if (offsets.size() != 2 || offsets[1] < offsets[0] ||
        static_cast<std::uint64_t>(offsets[1] - offsets[0]) != entry.bytes) {
      refuse(concat("its offsets do not span the ", entry.bytes, " bytes that its shape needs"));
    }
    entry.name = std::exchange(name_, {});
    entry.begin = data_begin_ + offsets[0];
    header_.entries.push_back(std::move(entry));
    check_counts(header_);
  }

  SafetensorsHeader& header_;
  std::uint64_t data_begin_;
  int depth_ = 0;
  bool in_object_ = false;  ///< Whether the value of `name_` is one.
  std::string name_;
  std::string field_;
  std::optional<std::string> dtype_;
  std::optional<std::vector<std::int64_t>> shape_;
  std::optional<std::vector<std::int64_t>> offsets_;
  std::vector<std::int64_t>* sizes_ = nullptr;  ///< The one of those two that is being read.
};

/// What a file is, as far as its first bytes tell, and what to do about it.
std::optional<std::string> other_kind(std::string_view file) {
  constexpr std::string_view kConvert =
      "load it in Python, and save its state dict with safetensors.torch.save_file()";
  constexpr std::string_view kFetchAgain = ", and no safetensors file: download or copy it again";
  if (file.empty()) return concat("empty", kFetchAgain);
  if (const auto kind = kind_of_file(file)) {
    return concat(kind->name,
                  ", and no safetensors file: ", remedy_for(kind->family).value_or(kConvert));
  }
  const std::string_view start = file.substr(0, 512);
  if (start.find_first_not_of('\0') == std::string_view::npos) {
    return concat("all zeros at its start", kFetchAgain);
  }
  const std::string_view line =
      start.substr(0, std::min<std::size_t>(start.find_first_of("\r\n"), 60));
  if (line.empty() || printable(line) != line) return std::nullopt;
  return concat("text that starts with \"", line, "\", and no safetensors file");
}

/// The length of the header's JSON.
std::uint64_t header_length(std::string_view file) {
  const bool has_json = file.size() > kLengthBytes && file[kLengthBytes] == '{';
  std::uint64_t length = UINT64_MAX;
  if (has_json) std::memcpy(&length, file.data(), kLengthBytes);
  // A length can look like any short signature, so those count only for a file that is not sound.
  if (length > kLongestHeader) {
    if (const auto kind = other_kind(file)) throw Error("it is " + *kind);
  }
  if (!has_json) throw Error("it is no safetensors file");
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
  SafetensorsHeader header;
  HeaderReader reader(header, kLengthBytes + length);
  if (!json::sax_parse(file.substr(kLengthBytes, length), &reader)) {
    throw Error("its JSON is cut off or malformed");
  }

  using Entry = SafetensorsHeader::Entry;
  std::ranges::sort(header.entries, {}, &Entry::name);
  const auto twice = std::ranges::adjacent_find(header.entries, {}, &Entry::name);
  if (twice != header.entries.end())
    throw Error(concat("it has ", twice->name.substr(0, 200), " twice"));
  std::ranges::sort(header.entries, {}, [](const Entry& entry) {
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
