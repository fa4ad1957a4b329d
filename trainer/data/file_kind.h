#pragma once

#include <string>
#include <string_view>

// Files that are not what their names say.
namespace allstep::trainer {

/// Throws if the file only stands for one that Git LFS has not fetched.
void refuse_lfs_pointer(const std::string& name, std::string_view content);

/// Throws if the file is of a kind with a signature too long to be there by chance. `wanted` is
/// such as "a .npy file".
void refuse_known_kinds(const std::string& name, std::string_view content, std::string_view wanted);

/// For a file that is surely not `wanted`. Says what it is, if its first bytes tell.
[[noreturn]] void refuse_kind(const std::string& name, std::string_view content,
                              std::string_view wanted);

}  // namespace allstep::trainer
