#pragma once

#include <string>
#include <vector>

#include "trainer/config/arguments.h"
#include "trainer/config/config.h"

// The files that a command reads, and so must never delete or replace.
namespace allstep::trainer {

struct JobInput {
  std::string name;  ///< The key or the flag that gives it.
  Path path;         ///< A file or a folder.
};

/// Those that exist. Any text among a task's keys counts if it names one.
std::vector<JobInput> inputs_of(const Config& config, const Arguments& arguments);

/// Whether both exist and are one file or folder, by whatever links.
bool is_same_file(const Path& one, const Path& other);
/// Whether `path` is `folder` or lies below it, by its name or where its links lead.
bool lies_in_folder(const Path& path, const Path& folder);

}  // namespace allstep::trainer
