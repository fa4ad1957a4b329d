#include "trainer/data/tokens.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <set>

#include "common/file_kind.h"
#include "common/hash.h"
#include "trainer/data/formats.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

/// How much of a file tells what it holds.
constexpr std::size_t kTellingBytes = 4096;

bool seems_binary(std::string_view content) {
  return content.substr(0, kTellingBytes).find('\0') != std::string_view::npos;
}

/// Token ids cannot pass for plain text: the small ones have control characters for their high
/// bytes.
bool is_plain_text(std::string_view content) {
  const std::string_view start = content.substr(0, kTellingBytes);
  return start.size() >= 64 && std::ranges::none_of(start, [](unsigned char byte) {
           return byte < ' ' && byte != '\n' && byte != '\r' && byte != '\t';
         });
}

bool has_extension(const Path& file, std::string_view extension) {
  return lower_case(file.extension()) == extension;
}

bool is_table_file(const Path& file) {
  return std::ranges::any_of(std::array{".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"},
                             [&](const char* extension) { return has_extension(file, extension); });
}

/// Throws if most of the bytes at `path` are tables, whose separators and braces are no prose.
void refuse_tables(const Path& path) {
  std::uintmax_t in_tables = 0;
  std::uintmax_t in_others = 0;
  Path table;
  for (const Path& file : is_folder(path) ? list_files(path) : std::vector{path}) {
    std::error_code error;
    const std::uintmax_t bytes = std::filesystem::file_size(file, error);
    (is_table_file(file) ? in_tables : in_others) += error ? 0 : bytes;
    if (table.empty() && is_table_file(file)) table = file;
  }
  if (in_tables <= in_others) return;
  refuse(short_path(table), R"( is a table, but data.format is "text". Set data.format = "table" )",
         "with data.tokenizer, and name its column in data.text, or its columns in data.prompt and "
         "data.completion. To read the file as plain text, rename it to .txt.");
}

/// Whether every second id is next to nothing, as when 32-bit or 64-bit ids are read as 16-bit.
bool has_wider_ids(const Array& ids) {
  std::vector<double> start(std::min<std::int64_t>(ids.rows(), kTellingBytes));
  ids.read(0, std::ssize(start), start.data());
  std::array<double, 2> largest{};
  for (std::size_t i = 0; i < start.size(); ++i) {
    largest[i % 2] = std::max(largest[i % 2], start[i]);
  }
  const double high_half = largest[0] < 4096 ? 0 : 15;
  return start.size() >= 64 && ids.rows() % 2 == 0 && largest[0] > 0 && largest[1] <= high_half;
}

/// Reads bare ids, as nanoGPT writes them, or ids behind the header of llm.c.
Array parse_raw_ids(const std::string& name, const Bytes& file, const std::string& token_type) {
  const std::string_view bytes = file.view();
  detail::refuse_known_kinds(name, bytes, "a file of token ids");
  constexpr std::size_t kHeaderBytes = 1024;
  std::array<std::int32_t, 3> fields{};  // A date that names the format, a version, and the count.
  if (bytes.size() >= kHeaderBytes) std::memcpy(fields.data(), bytes.data(), sizeof fields);
  if (fields[0] == 20240520 || fields[0] == 20240801) {
    return {name, file, {{'u', fields[0] == 20240520 ? 2 : 4}, {fields[2]}, false, kHeaderBytes}};
  }
  const std::string type = token_type.empty() ? "uint16" : token_type;
  const int width = type == "uint16" ? 2 : type == "int64" ? 8 : 4;
  if (bytes.size() % width != 0) {
    refuse(name, " has ", counted(std::ssize(bytes), "byte"), ", which is no whole number of ",
           type, " ids; it is cut off, or data.token_type must name another type");
  }
  Array ids(name, file, {{type[0], width}, {std::ssize(bytes) / width}});
  if (token_type.empty() && has_wider_ids(ids)) {
    refuse(name, R"( seems to hold ids wider than uint16; set data.token_type to "uint32", )",
           R"("int64", or "uint16" if it does not)");
  }
  return ids;
}

}  // namespace

Tokens::Tokens(const Path& path, const DataConfig& config, std::vector<std::string>& notes)
    : name_(short_path(path)) {
  refuse_tables(path);
  is_folder(path) ? add_folder(path, notes) : add_file(path, config);
  count_tokens();
  if (!ids_.empty()) fingerprint_ = ids_[0].fingerprint();
  for (const TextFile& file : texts_) {
    const std::size_t budget = (std::size_t{64} << 20) / texts_.size();
    fingerprint_ = detail::mix(fingerprint_, trainer::fingerprint(file.text.view(), budget));
  }
}

void Tokens::tokenize(const DataContext& context) {
  if (!ids_.empty()) return;
  ids_ = encode_texts(context, name_, texts_);
  for (TextFile& file : texts_) file.text = Bytes().made_from(file.text);
  fingerprint_ = detail::mix(fingerprint_, context.tokenizer->fingerprint());
  count_tokens();
}

std::int64_t Tokens::row_size() const {
  return !ids_.empty() && ids_[0].row_size() > 1 ? ids_[0].row_size() : 0;
}

void Tokens::read(std::int64_t first, std::int64_t count, std::int64_t* out) const {
  // Text that has been tokenized is not read again, so its files take turns to be looked at.
  if (!ids_.empty() && !texts_.empty()) texts_[detail::mix(0, first) % texts_.size()].text.check();
  for (auto piece = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1; count > 0;
       ++piece) {
    const std::int64_t offset = first - starts_[piece];
    const std::int64_t taken = std::min(count, starts_[piece + 1] - first);
    if (are_bytes()) {
      const Bytes& text = texts_[piece].text;
      for (const unsigned char byte : text.view().substr(offset, taken)) *out++ = byte;
      text.check();
    } else {
      const Array& ids = ids_[piece];
      std::vector<double> values(taken);
      ids.read(offset / ids.row_size(), taken / ids.row_size(), values.data());
      // What is no id is left for the caller to refuse.
      for (const double id : values) {
        *out++ = id >= 0 && id < 1e18 && id == std::floor(id) ? static_cast<std::int64_t>(id) : -1;
      }
    }
    first += taken;
    count -= taken;
  }
}

void Tokens::add_file(const Path& path, const DataConfig& config) {
  const Bytes file = Bytes::map(path);
  detail::refuse_lfs_pointer(name_, file.view());
  if (has_extension(path, ".npy")) {
    const Shape& shape = ids_.emplace_back(parse_npy(name_, file)).shape();
    if (shape.size() > 2) {
      refuse(name_, " has the shape ", shape_text(shape),
             "; token ids are [N], or [N, T] with a sample in each row");
    }
  } else if (!has_extension(path, ".bin")) {
    add_text(path, file);
  } else if (config.token_type.empty() && is_plain_text(file.view())) {
    detail::refuse_known_kinds(name_, file.view(), "a file of token ids");
    add_text(path, file);
  } else {
    ids_.push_back(parse_raw_ids(name_, file, config.token_type));
  }
}

void Tokens::add_text(const Path& path, const Bytes& file) {
  const std::string name = short_path(path);
  const std::string_view bytes = file.view();
  // A model of bytes can learn any 8-bit text, but an archive or UTF-16 was not meant for it.
  if (seems_binary(bytes)) {
    detail::refuse_known_kinds(name, bytes, "text");
    detail::require_utf8(name, bytes, bytes);
  }
  texts_.push_back({name, file.part(detail::without_byte_order_mark(bytes))});
}

/// Leaves out binary files, and links to files that it has already.
void Tokens::add_folder(const Path& folder, std::vector<std::string>& notes) {
  std::set<Path> seen;
  std::vector<Path> taken;
  std::vector<Path> binary;
  for (const Path& path : list_files(folder)) {
    std::error_code error;
    if (!seen.insert(std::filesystem::weakly_canonical(path, error)).second) continue;
    const Bytes file = Bytes::map(path);
    const bool text = has_extension(path, ".bin")
                          ? is_plain_text(file.view())
                          : has_extension(path, ".txt") || !seems_binary(file.view());
    (text ? taken : binary).push_back(path);
    if (text) add_text(path, file);
  }
  const std::string left_out =
      binary.empty() ? "" : "; leaving out, as binary, " + name_files(binary, folder);
  if (taken.empty()) refuse(name_, " has no text files, and no train.bin or train.npy", left_out);
  notes.push_back(
      concat("the text of ", name_, " is taken from ", name_files(taken, folder), left_out));
}

void Tokens::count_tokens() {
  starts_ = {0};
  for (const Array& ids : ids_) starts_.push_back(starts_.back() + count_elements(ids.shape()));
  if (!ids_.empty()) return;
  for (const TextFile& file : texts_)
    starts_.push_back(starts_.back() + std::ssize(file.text.view()));
}

std::string name_files(const std::vector<Path>& files, const Path& folder) {
  std::map<std::string, std::vector<std::string>> by_extension;
  for (const Path& file : files) {
    by_extension[lower_case(file.extension())].push_back(file.lexically_relative(folder));
  }
  std::vector<std::string> groups;
  groups.reserve(by_extension.size());
  for (const auto& [extension, names] : by_extension) {
    groups.push_back(
        names.size() <= 4
            ? join(names)
            : concat(names[0], " and ", grouped_number(std::ssize(names) - 1), " more ",
                     extension.empty() ? "files without an extension" : extension + " files"));
  }
  return some_of(groups);
}

}  // namespace allstep::trainer
