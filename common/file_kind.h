#pragma once

#include <optional>
#include <string>
#include <string_view>

// Messages about files that are not what their names say.
namespace allstep::detail {

/// What a file's first bytes show it to be, in words that follow "it is", if they show anything.
std::optional<std::string_view> kind_of_file(std::string_view content);

/// Throws an InputError if the file only stands for one that Git LFS has not fetched.
void refuse_lfs_pointer(const std::string& name, std::string_view content);

/// Throws an InputError if kind_of_file() knows the file. `wanted` is such as "a .npy file".
void refuse_known_kinds(const std::string& name, std::string_view content, std::string_view wanted);

/// Throws an InputError about a file that is surely not `wanted`.
[[noreturn]] void refuse_kind(const std::string& name, std::string_view content,
                              std::string_view wanted);

}  // namespace allstep::detail
