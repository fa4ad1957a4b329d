#include "trainer/report/files.h"

#include <algorithm>
#include <system_error>

namespace allstep::trainer {

namespace fs = std::filesystem;
using detail::refuse_file;

File open_to_read(const Path& path) { return File::open(path, refuse_file); }
File open_to_append(const Path& path) { return File::append(path, refuse_file); }
AtomicFile open_to_replace(const Path& path) { return {path, kPartialSuffix, refuse_file}; }

void write_file(const Path& path, std::string_view bytes) {
  AtomicFile file = open_to_replace(path);
  file.write(bytes);
  file.commit();
}

void make_folder(const Path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) refuse("cannot make the folder ", short_path(path), ": ", error.message());
}

std::vector<fs::directory_entry> list_folder(const Path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    if (name[0] != '.' && name != "__MACOSX" && name != "@eaDir") entries.push_back(*at);
  }
  if (error) refuse("cannot read the folder ", short_path(folder), ": ", error.message());
  std::ranges::sort(entries, {}, [](const auto& entry) -> auto& { return entry.path().native(); });
  return entries;
}

std::vector<Path> list_files(const Path& folder) {
  std::vector<Path> files;
  for (const fs::directory_entry& entry : list_folder(folder)) {
    std::error_code error;
    if (!entry.is_directory(error)) {
      files.push_back(entry.path());
      continue;
    }
    for (Path above = folder; entry.is_symlink(error); above = above.parent_path()) {
      if (fs::equivalent(above, entry.path(), error)) {
        refuse(short_path(entry.path()), " is a link to a folder that holds it");
      }
      if (above == above.parent_path()) break;
    }
    std::ranges::move(list_files(entry.path()), std::back_inserter(files));
  }
  return files;
}

bool is_folder(const Path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

bool is_present(const Path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

}  // namespace allstep::trainer
