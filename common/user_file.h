#pragma once

#include <allstep/input_error.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "common/file.h"
#include "common/text.h"

// Reading the files that a user names. Every failure is an InputError with the path and the cause.
namespace allstep::detail {

/// Throws an InputError made of the parts.
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw InputError(concat(parts...));
}

/// Reports a File's failure as an InputError.
[[noreturn]] void refuse_file(const FileFailure& failure);

/// The path as people would type it: relative to the working directory if it lies below that.
std::string short_path(const Path& path);

/// Throws, with the number of the line, unless `part` of the text of the file `name` is UTF-8.
void require_utf8(const std::string& name, std::string_view text, std::string_view part);

std::string_view without_byte_order_mark(std::string_view text);

/// The text in a file's bytes, which must be UTF-8.
std::string_view decode_text(const std::string& name, std::string_view bytes);

/// The text of a regular file. A file of more than `limit` bytes is refused unread.
std::string read_text(const Path& path, std::int64_t limit);

}  // namespace allstep::detail
