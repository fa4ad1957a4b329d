#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "common/text.h"
#include "launcher/errors.h"

namespace allstep::launcher {

/// The launcher's flags, from the command line or else from torchrun's PET_ variables.
class Flags {
 public:
  /// Where the launcher's flags end.
  enum class Style {
    /// At the first word that is not a flag, as in torchrun. Flags may be abbreviated.
    BeforeProgram,
    /// Nowhere: they are picked out from among the flags of one of allstep's own programs.
    AmongOthers,
  };

  /// The word after one of `other_value_flags` is never taken for a flag of the launcher.
  /// `command_flags` names further flags with a value, which only this command has.
  Flags(const Words& words, Style style, const Words& other_value_flags = {},
        const Words& command_flags = {});

  /// Flags are asked for by their long name, with dashes. text() falls back on the default.
  std::optional<std::string> given(const std::string& name) const;
  std::string text(const std::string& name) const;
  bool on(const std::string& name) const;

  /// The words that are not the launcher's.
  const Words& rest() const { return rest_; }
  /// Those of the launcher's flags `names` that were given, as "--name=value".
  Words spelled_out(const Words& names) const;

 private:
  std::map<std::string, std::string> values_;
  Words rest_;
};

/// A help text with all the flags, after `description` and a usage line.
std::string flags_help(const std::string& command, const std::string& arguments,
                       const std::string& description);

/// A completion script for "bash", "zsh" or "tcsh".
std::string completion_script(const std::string& shell, const Words& commands);

}  // namespace allstep::launcher
