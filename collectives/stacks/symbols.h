#pragma once

#include <string>

namespace allstep::detail::stacks {

/// "FUNCTION (FILE+0xOFFSET)" for an address in this process's code, where the offset is the one
/// that addr2line takes. Unlike dladdr(), it also knows the functions that a file does not export.
std::string describe_address(const void* address);

}  // namespace allstep::detail::stacks
