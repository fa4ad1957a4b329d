// The stacks of Python's threads, for the report on a rank that hangs.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <iomanip>
#include <thread>

#include "collectives/stacks/native_stack.h"
#include "collectives/stacks/reporter.h"
#include "common/file_descriptor.h"
#include "common/stack_protocol.h"
#include "python/core/convert.h"

namespace allstep::python {
namespace {

constexpr detail::Seconds kWaitForGil{0.5};
constexpr std::size_t kLongestDump = 1 << 20;

/// Where faulthandler writes, and how it names the main thread there.
int dump_file = -1;
std::uint64_t main_thread_id = 0;

int new_dump_file() { return memfd_create("allstep-stacks", MFD_CLOEXEC); }

/// Keeps Python's threads still, since reading frames while they change could crash. If the GIL is
/// not to be had, its holder is in C code, and they are still already.
class StoppedInterpreter {
 public:
  StoppedInterpreter() {
    std::promise<void> taken;
    const std::future<void> has_gil = taken.get_future();
    std::thread([taken = std::move(taken), resumed = resume_.get_future()]() mutable {
      const PyGILState_STATE state = PyGILState_Ensure();
      taken.set_value();
      resumed.wait();
      PyGILState_Release(state);
    }).detach();
    has_gil.wait_for(kWaitForGil);
  }
  StoppedInterpreter(const StoppedInterpreter&) = delete;
  StoppedInterpreter& operator=(const StoppedInterpreter&) = delete;
  ~StoppedInterpreter() { resume_.set_value(); }

 private:
  std::promise<void> resume_;
};

/// faulthandler is the one way to read all threads' frames without the GIL, and a signal the one
/// way to call it so. The signal goes to this thread, and disturbs no other.
std::string dump_threads() {
  // A new file each time, since ranks that were forked share the one before.
  const detail::FileDescriptor fresh(new_dump_file());
  if (dup3(fresh.get(), dump_file, O_CLOEXEC) < 0) return {};
  {
    const StoppedInterpreter stopped;
    std::raise(detail::stacks::interpreter_stack_signal());
  }
  lseek(dump_file, 0, SEEK_SET);
  return detail::read_all(dump_file, kLongestDump);
}

std::string python_stacks(const std::function<std::string()>& native) {
  struct Thread {
    bool is_main;
    detail::Words frames;
  };
  const std::string main_id =
      detail::concat("0x", std::hex, std::setfill('0'), std::setw(16), main_thread_id);
  std::vector<Thread> threads;
  for (const std::string& line : detail::split(dump_threads(), "\n")) {
    if (line.starts_with("Thread ") || line.starts_with("Current thread ")) {
      threads.push_back({detail::contains(line, main_id)});
    } else if (!threads.empty() && (line.starts_with("File ") || line == "...")) {
      threads.back().frames.push_back(line);
    }
  }
  std::string main;
  std::string others;
  for (const auto& [is_main, frames] : threads) {
    if (frames.empty()) continue;
    if (!is_main) {
      others += detail::stack_paragraph("another thread", frames);
    } else if (!detail::contains(frames.front(), "/allstep/_trainer/main.py")) {
      // The trainer's loop is C++, so from there only the native stack tells anything.
      main = detail::stack_paragraph("main thread", frames);
    }
  }
  return (main.empty() ? native() : main) + others;
}

}  // namespace

void serve_stacks() {
  dump_file = new_dump_file();
  if (dump_file < 0) detail::throw_errno("make a file for stacks");
  main_thread_id =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<std::uint64_t>();
  py::module_::import("faulthandler")
      .attr("register")(detail::stacks::interpreter_stack_signal(), dump_file);
  // Once the interpreter is finalizing, no thread may ask for its lock.
  py::module_::import("atexit").attr("register")(py::cpp_function([] {
    const py::gil_scoped_release released;
    detail::stacks::set_interpreter(nullptr);
  }));
  detail::stacks::set_interpreter(python_stacks);
  detail::stacks::serve_launcher();
}

}  // namespace allstep::python
