#include "trainer/data/file_kind.h"

#include <array>

#include "trainer/report/text.h"

namespace allstep::trainer {
namespace {

struct FileKind {
  std::string_view signature;
  std::string_view name;
  std::string_view advice;
};

constexpr std::string_view kSaveAgain = "load it in Python, and save it again";
constexpr std::string_view kUnpackFirst = "unpack it first";

constexpr std::array<FileKind, 6> kSureKinds{{
    {"PK\x03\x04", "a zip archive, as a .npz file is or torch.save() writes",
     "if it is a .npz file, call it so"},
    {"\x93NUMPY", "a .npy file", "call it so"},
    {"\x89HDF\r\n", "an HDF5 file", kSaveAgain},
    {"\x80\x02\x8a\x0a\x6c\xfc", "a pickle, as torch.save() once wrote", kSaveAgain},
    {"\xfd\x37zXZ", "compressed with xz", kUnpackFirst},
    {"\x28\xb5\x2f\xfd", "compressed with zstd", kUnpackFirst},
}};

constexpr std::array<FileKind, 6> kLikelyKinds{{
    {"\x80\x02", "a pickle", kSaveAgain},
    {"\x80\x03", "a pickle", kSaveAgain},
    {"\x80\x04", "a pickle", kSaveAgain},
    {"\x80\x05", "a pickle", kSaveAgain},
    {"\x1f\x8b", "compressed with gzip", kUnpackFirst},
    {"BZh", "compressed with bzip2", kUnpackFirst},
}};

[[noreturn]] void refuse_as(const std::string& name, const FileKind& kind,
                            std::string_view wanted) {
  refuse(name, " is not ", wanted, ": it is ", kind.name, "; ", kind.advice);
}

bool is_web_page(std::string_view content) {
  if (content.starts_with("\xef\xbb\xbf")) content.remove_prefix(3);
  const std::string start = lower_case(std::string(detail::trim(content.substr(0, 512))));
  return start.starts_with("<!doctype") || start.starts_with("<html") || start.starts_with("<?xml");
}

/// From protocol 4 on, a frame follows the version. Its length has 8 bytes.
bool is_framed_pickle(std::string_view content) {
  return (content.starts_with("\x80\x04\x95") || content.starts_with("\x80\x05\x95")) &&
         content.size() > 11 && content.substr(7, 4) == std::string(4, '\0') &&
         content.ends_with('.');
}

}  // namespace

void refuse_lfs_pointer(const std::string& name, std::string_view content) {
  if (content.size() < 1024 && content.starts_with("version https://git-lfs"))
    refuse(name, " is a Git LFS pointer, not the file itself; run git lfs pull in its repository");
}

void refuse_known_kinds(const std::string& name, std::string_view content,
                        std::string_view wanted) {
  refuse_lfs_pointer(name, content);
  if (is_web_page(content)) {
    refuse_as(name, {{}, "a web page", "download the file itself, not the page that shows it"},
              wanted);
  }
  if (is_framed_pickle(content)) refuse_as(name, {{}, "a pickle", kSaveAgain}, wanted);
  for (const FileKind& kind : kSureKinds) {
    if (content.starts_with(kind.signature)) refuse_as(name, kind, wanted);
  }
}

void refuse_kind(const std::string& name, std::string_view content, std::string_view wanted) {
  refuse_known_kinds(name, content, wanted);
  for (const FileKind& kind : kLikelyKinds) {
    if (content.starts_with(kind.signature)) refuse_as(name, kind, wanted);
  }
  refuse(name, " is not ", wanted, content.empty() ? ": it is empty" : "");
}

}  // namespace allstep::trainer
