#pragma once

#include <allstep/error.h>

namespace allstep {

/// Something that the user must correct: the config, the data or the command line. The trainer
/// prints the message once for the whole job and exits with code 2, which is never restarted.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace allstep
