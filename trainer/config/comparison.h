#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "trainer/config/arguments.h"
#include "trainer/config/config.h"

// Each rank reads its own copy of the config, and nothing else makes them the same.
namespace allstep::trainer {

/// Values as text, by key.
using ComparedKeys = std::map<std::string, std::string>;

/// The built-in keys and the flags on which all ranks must agree. It leaves out those that describe
/// a host, such as paths: what lies at a path is compared by its content.
ComparedKeys compared_keys(Config config, const Arguments& arguments);

/// The same for [task], without absolute paths and the keys in `paths`.
ComparedKeys compared_task_keys(const Config& config, const std::set<std::string>& paths);

/// Names each key that differs, with the ranks' `ids` and their values. Empty if they all agree.
std::string describe_differences(const std::vector<ComparedKeys>& of_ranks,
                                 const std::vector<int>& ids);

}  // namespace allstep::trainer
