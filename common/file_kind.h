#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

// For files that are not what their names say.
namespace allstep::detail {

struct FileKind {
  enum class Family : std::uint8_t { LfsPointer, WebPage, Zip, Npy, ForPython, Compressed };

  std::string_view name;  ///< Follows "it is".
  Family family;
  bool sure;  ///< Its signature is too long to be there by chance.
};

/// What a file is, as far as its signature tells.
std::optional<FileKind> kind_of_file(std::string_view content);

/// What to do with such a file, unless that depends on what was wanted in its place.
std::optional<std::string_view> remedy_for(FileKind::Family family);

}  // namespace allstep::detail
