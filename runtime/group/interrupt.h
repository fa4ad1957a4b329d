#pragma once

#include <allstep/group.h>

#include <functional>

namespace allstep::detail {

/// Has blocked threads call `check` a few times a second. If it throws, so does their collective.
void set_interrupt_check(const Group& group, const std::function<void()>& check);

}  // namespace allstep::detail
