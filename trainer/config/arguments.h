#pragma once

#include <string>
#include <vector>

#include "trainer/report/text.h"

namespace allstep::trainer {

enum class Command { Train, Eval, Predict, Check, Init };

/// The worker's command line.
struct Arguments {
  Command command = Command::Train;
  Path config;
  std::vector<std::string> assignments;
  bool restart = false;
  bool trace = false;
  bool as_configured = false;
  Path weights;
  Path input;
  Path output;
  std::string kind = "images";
  /// The file that init writes a config for, with --kind table.
  Path table;
  /// The text to print in place of doing anything, for --help.
  std::string help;
};

/// Throws an InputError for a flag that is unknown, or that the command does not take.
Arguments parse_arguments(int argc, const char* const* argv);

}  // namespace allstep::trainer
