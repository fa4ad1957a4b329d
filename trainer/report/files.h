#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/file.h"
#include "trainer/report/text.h"

// The user's files. Every failure is an InputError that names the path and the system's reason.
namespace allstep::trainer {

using detail::AtomicFile;
using detail::File;

/// Ends the name of an AtomicFile until it is committed.
inline constexpr std::string_view kPartialSuffix = ".allstep-partial";

/// Refuses anything but a regular file.
File open_to_read(const Path& path);
/// Opens a file for reading and appending, and makes it if it is absent.
File open_to_append(const Path& path);
AtomicFile open_to_replace(const Path& path);

void write_file(const Path& path, std::string_view bytes);
void make_folder(const Path& path);

/// What a folder holds, sorted by name, without what desktops and archivers leave there.
std::vector<std::filesystem::directory_entry> list_folder(const Path& folder);
/// The files in a folder and in those below it, sorted and filtered as by list_folder().
std::vector<Path> list_files(const Path& folder);
/// The next two functions also return false if the path cannot be looked at.
bool is_folder(const Path& path);
bool is_present(const Path& path);

}  // namespace allstep::trainer
