#include "common/user_file.h"

#include <utf8.h>

#include <algorithm>

namespace allstep::detail {

void refuse_file(const FileFailure& failure) {
  using enum FileFailure::Kind;
  const auto kind = failure.kind;
  const std::string name = short_path(kind == Rename ? failure.renamed_to : failure.path);
  if (kind == IsFolder) refuse(name, " is a folder, not a file");
  if (kind == NotRegular) refuse(name, " is not a regular file");
  const char* verb = kind == Open ? "open" : kind == Read ? "read" : kind == Map ? "map" : "write";
  refuse("cannot ", verb, " ", name, ": ", failure.cause.message());
}

std::string short_path(const Path& path) {
  std::error_code error;
  const Path relative = path.lexically_relative(std::filesystem::current_path(error));
  const bool below = !error && !relative.empty() && *relative.begin() != "..";
  return (below ? relative : path).string();
}

void require_utf8(const std::string& name, std::string_view text, std::string_view part) {
  const auto* const invalid = utf8::find_invalid(part.begin(), part.end());
  if (invalid == part.end()) return;
  refuse(name, ":", 1 + std::count(text.begin(), invalid, '\n'),
         ": the line is not UTF-8; save the file as UTF-8");
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(utf8::starts_with_bom(text.begin(), text.end()) ? sizeof utf8::bom : 0);
}

std::string_view decode_text(const std::string& name, std::string_view bytes) {
  require_utf8(name, bytes, bytes);
  return without_byte_order_mark(bytes);
}

std::string read_text(const Path& path, std::int64_t limit) {
  const File file = File::open(path, refuse_file);
  const std::int64_t size = file.size();
  if (size > limit) refuse(short_path(path), " has ", size, " bytes; the limit is ", limit);
  return std::string(decode_text(short_path(path), file.read(0, size)));
}

}  // namespace allstep::detail
