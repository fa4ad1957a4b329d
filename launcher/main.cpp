#include <fcntl.h>
#include <unistd.h>

#include "launcher/cli/commands.h"
#include "launcher/process/posix.h"

int main(int argc, char** argv) {
  using namespace allstep::launcher;
  // Were a standard descriptor closed, a pipe or socket would take its number and get the output.
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(standard, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) return 1;
  }
  try {
    return run_command({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    say(error.what());
    return exit_code_of(error);
  }
}
