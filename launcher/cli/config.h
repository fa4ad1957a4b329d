#pragma once

#include <optional>
#include <string>

#include "common/file.h"
#include "common/text.h"
#include "launcher/errors.h"

namespace allstep::launcher {

/// The trainer's flags that take a value.
inline const Words kTrainerValueFlags{"--command", "--set",    "--weights",
                                      "--input",   "--output", "--kind"};

/// The little that the launcher needs from a job's config. Each is empty if not set.
struct ConfigPeek {
  /// `task.program`, as a path that can be started.
  std::string program;
  std::string backend;
  std::string device;
  /// `distributed.timeout`, in seconds.
  std::optional<double> timeout;
};

/// Reads the config and the --set flags among the trainer's arguments. What is wrong with them is
/// left for the trainer to explain, except a program that does not exist.
ConfigPeek peek_at_config(const Words& trainer_arguments);

/// The first of the trainer's arguments that is no flag.
Path config_path(const Words& arguments);

/// The values of all `flag VALUE` and `flag=VALUE` among `words`.
Words values_of(const std::string& flag, const Words& words);

}  // namespace allstep::launcher
