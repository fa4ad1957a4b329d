#include "runtime/base/exit_check.h"

#include <cxxabi.h>

#include <cstdlib>
#include <exception>

#include "collectives/diagnosis.h"
#include "common/exit_codes.h"
#include "common/text.h"

namespace allstep::detail {

// Unlike atexit(), this pair registers a handler for one object, and runs and removes it early.
ExitCheck::ExitCheck(std::function<std::string()> find_fault) : find_fault_(std::move(find_fault)) {
  abi::__cxa_atexit(run, this, this);
}

ExitCheck::~ExitCheck() { abi::__cxa_finalize(this); }

void ExitCheck::run(void* check) {
  const auto& self = *static_cast<ExitCheck*>(check);
  if (std::uncaught_exceptions() > 0 || ::getpid() != self.process_) return;
  const std::string fault = self.find_fault_();
  if (fault.empty()) return;
  warn(fault);
  ::on_exit(
      [](int code, void* /*unused*/) {
        if (code == 0) std::exit(kFailedCode);  // glibc goes on with the remaining handlers.
      },
      nullptr);
}

}  // namespace allstep::detail
