#pragma once

#include <allstep/input_error.h>

#include <exception>
#include <string>

#include "common/exit_codes.h"

namespace allstep::launcher {

// The launcher is a program, and uses common/ as its own.
using namespace detail;

/// Ends the launcher with a message and an exit code. An InputError gives kUsageCode, and any
/// other exception kFailedCode.
class ExitError : public Error {
 public:
  ExitError(const std::string& message, int code) : Error(message), code_(code) {}
  int code() const { return code_; }

 private:
  int code_;
};

class UsageError : public ExitError {
 public:
  explicit UsageError(const std::string& message) : ExitError(message, kUsageCode) {}
};

inline int exit_code_of(const std::exception& error) {
  const auto* coded = dynamic_cast<const ExitError*>(&error);
  if (coded != nullptr) return coded->code();
  return dynamic_cast<const InputError*>(&error) != nullptr ? kUsageCode : kFailedCode;
}

}  // namespace allstep::launcher
