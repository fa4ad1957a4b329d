#include "common/file_kind.h"

#include <array>
#include <string>
#include <utility>

#include "common/text.h"

namespace allstep::detail {
namespace {

using enum FileKind::Family;

constexpr std::array<std::pair<std::string_view, FileKind>, 13> kSignatures{{
    {"PK\x03\x04", {"a zip archive, as torch.save() and numpy.savez() write", Zip, true}},
    {"\x93NUMPY", {"a .npy file", Npy, true}},
    {"\x89HDF\r\n", {"an HDF5 file", ForPython, true}},
    {"\x80\x02\x8a\x0a\x6c\xfc", {"a pickle, as torch.save() once wrote", ForPython, true}},
    {"\xfd\x37zXZ", {"compressed with xz", Compressed, true}},
    {"\x28\xb5\x2f\xfd", {"compressed with zstd", Compressed, true}},
    {"GGUF", {"a GGUF file", ForPython, false}},
    {"\x80\x02", {"a pickle", ForPython, false}},
    {"\x80\x03", {"a pickle", ForPython, false}},
    {"\x80\x04", {"a pickle", ForPython, false}},
    {"\x80\x05", {"a pickle", ForPython, false}},
    {"\x1f\x8b", {"compressed with gzip", Compressed, false}},
    {"BZh", {"compressed with bzip2", Compressed, false}},
}};

bool is_web_page(std::string_view content) {
  if (content.starts_with("\xef\xbb\xbf")) content.remove_prefix(3);
  const std::string start = lower_case(std::string(trim(content.substr(0, 512))));
  return start.starts_with("<!doctype") || start.starts_with("<?xml") ||
         (start.starts_with('<') && contains(start, "<html"));
}

/// From protocol 4 on, a frame follows the version. Its length has 8 bytes.
bool is_framed_pickle(std::string_view content) {
  return (content.starts_with("\x80\x04\x95") || content.starts_with("\x80\x05\x95")) &&
         content.size() > 11 && content.substr(7, 4) == std::string(4, '\0') &&
         content.ends_with('.');
}

}  // namespace

std::optional<FileKind> kind_of_file(std::string_view content) {
  if (content.size() < 1024 && content.starts_with("version https://git-lfs"))
    return FileKind{"a Git LFS pointer", LfsPointer, true};
  if (is_web_page(content)) return FileKind{"a web page", WebPage, true};
  if (is_framed_pickle(content)) return FileKind{"a pickle", ForPython, true};
  for (const auto& [signature, kind] : kSignatures) {
    if (content.starts_with(signature)) return kind;
  }
  return std::nullopt;
}

std::optional<std::string_view> remedy_for(FileKind::Family family) {
  switch (family) {
    case LfsPointer:
      return "run git lfs pull in its repository";
    case WebPage:
      return "download the file itself, not the page that shows it";
    case Compressed:
      return "unpack it first";
    default:
      return std::nullopt;
  }
}

}  // namespace allstep::detail
