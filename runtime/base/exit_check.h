#pragma once

#include <unistd.h>

#include <functional>
#include <string>

namespace allstep::detail {

/// Keeps a process from ending with code 0 on a fault that nothing has reported yet.
///
/// `find_fault` runs once: when this object is destroyed, or at exit() if it never is. A fault that
/// it returns is printed, and turns an exit code of 0 into 1.
class ExitCheck {
 public:
  explicit ExitCheck(std::function<std::string()> find_fault);
  ExitCheck(const ExitCheck&) = delete;
  ExitCheck& operator=(const ExitCheck&) = delete;
  ~ExitCheck();

 private:
  static void run(void* check);

  std::function<std::string()> find_fault_;
  pid_t process_ = ::getpid();
};

}  // namespace allstep::detail
