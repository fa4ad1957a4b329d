#include "common/file_kind.h"

#include <array>
#include <utility>

#include "common/user_file.h"

namespace allstep::detail {
namespace {

constexpr std::string_view kLfsSignature = "version https://git-lfs";
constexpr std::string_view kLfsPointer = "a Git LFS pointer; run git lfs pull in its repository";

/// A file of raw token ids has no signature, so these formats would otherwise be read as one.
constexpr auto kSignatures = std::to_array<std::pair<std::string_view, std::string_view>>({
    {kLfsSignature, kLfsPointer},
    {"PK\x03\x04", "a zip archive, as torch.save() writes, or a .npz file"},
    {"\x93NUMPY", "a .npy file"},
    {"\x80\x04\x95", "a pickle"},
    {"\x1f\x8b\x08", "compressed with gzip; unpack it first"},
});

}  // namespace

std::optional<std::string_view> kind_of_file(std::string_view content) {
  for (const auto& [signature, kind] : kSignatures) {
    if (content.starts_with(signature)) return kind;
  }
  const std::string start = lower_case(std::string(content.substr(0, 512)));
  if (start.find('<') < 8 && (contains(start, "<html") || contains(start, "<!doctype"))) {
    return "a web page; download the file itself, not the page that shows it";
  }
  return std::nullopt;
}

void refuse_lfs_pointer(const std::string& name, std::string_view content) {
  if (content.starts_with(kLfsSignature)) refuse(name, " is ", kLfsPointer);
}

void refuse_known_kinds(const std::string& name, std::string_view content,
                        std::string_view wanted) {
  refuse_lfs_pointer(name, content);
  if (const auto kind = kind_of_file(content)) refuse(name, " is not ", wanted, ": it is ", *kind);
}

void refuse_kind(const std::string& name, std::string_view content, std::string_view wanted) {
  refuse_known_kinds(name, content, wanted);
  refuse(name, " is not ", wanted, content.empty() ? ": it is empty" : "");
}

}  // namespace allstep::detail
