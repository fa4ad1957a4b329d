#include "common/file_descriptor.h"

#include <allstep/error.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace allstep::detail {

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) ::close(number_);
}

void throw_errno(const std::string& action) {
  const std::string cause = std::generic_category().message(errno);
  throw Error("cannot " + action + ": " + cause);
}

}  // namespace allstep::detail
