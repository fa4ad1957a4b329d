#include "collectives/stacks/reporter.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>
#include <thread>

#include "collectives/stacks/native_stack.h"
#include "common/deadline.h"
#include "common/socket.h"
#include "common/stack_protocol.h"
#include "common/stack_report.h"
#include "common/wire.h"
#include "common/worker_variables.h"

namespace allstep::detail::stacks {
namespace {

constexpr Seconds kBetweenLooks{0.2};
constexpr Seconds kWaitForLauncher{1};
/// Peers that warn of this rank within this time get one stack between them.
constexpr Seconds kSameWarning{5};

// Collectives and a signal handler set these, and the thread takes them.
std::atomic<bool> has_progressed = false;
std::atomic<double> extra_seconds = 0;
std::atomic<bool> is_awaited = false;
std::atomic<bool> is_asked = false;

std::atomic<Interpreter> current_interpreter = nullptr;

/// Nothing if no launcher of allstep's has started this process.
net::Socket connect_to_launcher() {
  const std::string text = environment_variable(kStacksVariable).value_or("");
  const std::size_t mark = text.find('@');
  const auto rank = to_number<int>(std::string_view(text).substr(0, mark));
  if (mark == std::string::npos || !rank || !has_own_stamp(environment_variable)) return {};
  net::Socket socket = net::Socket::connect(text.substr(mark), 0, kWaitForLauncher);
  socket.send(wire::pack(*rank, int{getpid()}));
  return socket;
}

/// mpirun and Slurm pass kStacksSignal on to all ranks.
void print_on_demand() {
  struct sigaction action{};
  sigaction(kStacksSignal, nullptr, &action);
  if (action.sa_handler != SIG_DFL) return;
  action.sa_handler = [](int /*signal*/) { is_asked = true; };
  action.sa_flags = SA_RESTART;
  sigaction(kStacksSignal, &action, nullptr);
}

class Reporter {
 public:
  /// It is never destroyed, since a process can also hang while it exits.
  static Reporter& of_this_process() {
    static std::atomic<Reporter*> latest = nullptr;
    for (Reporter* known = latest;;) {
      // A fork has its parent's object, but not the thread.
      if (known != nullptr && known->process_ == getpid()) return *known;
      auto fresh = std::make_unique<Reporter>();
      if (latest.compare_exchange_strong(known, fresh.get())) return *fresh.release();
    }
  }

  void serve_launcher() {
    const std::lock_guard lock(mutex_);
    if (is_running_) return;
    socket_ = connect_to_launcher();
    has_launcher_ = socket_.open();
    if (has_launcher_) start();
  }

  void watch_progress(int rank, int size, Seconds timeout) {
    serve_launcher();
    note_progress();
    const std::lock_guard lock(mutex_);
    job_ = {rank, timeout, static_cast<pid_t>(syscall(SYS_gettid))};
    if (has_launcher_) launcher_.send(StallReport().as_report());
    // A lone process without a launcher may be a notebook, which rests for hours.
    if (is_running_ || size == 1) return;
    print_on_demand();
    start();
  }

  void set_interpreter(Interpreter interpreter) {
    const std::lock_guard lock(interpreter_mutex_);
    current_interpreter = interpreter;
  }

 private:
  struct Job {
    int rank = 0;
    Seconds timeout = Seconds::max();
    pid_t thread = getpid();
  };

  void start() {
    // The thread inherits this mask, so that the program's signals go to the program's threads.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    sigdelset(&all, interpreter_stack_signal());
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([this] { run(); }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    is_running_ = true;
  }

  Job job() {
    const std::lock_guard lock(mutex_);
    return job_;
  }

  [[noreturn]] void run() {
    const Stopwatch since_start;
    for (AwakeClock clock;;) {
      if (socket_.open()) {
        socket_.wait(kBetweenLooks);
      } else {
        std::this_thread::sleep_for(kBetweenLooks);
      }
      answer_launcher();
      const Seconds now = clock.read(since_start.waited());
      judge_progress(now);
      if (has_launcher_) continue;
      if (is_asked.exchange(false)) print("SIGUSR2 has asked for this rank's stack");
      if (is_awaited.exchange(false) && now >= quiet_until_) {
        quiet_until_ = now + kSameWarning;
        print("other ranks are waiting for this one");
      }
    }
  }

  void answer_launcher() {
    const std::size_t requests = std::exchange(socket_.inbox(), {}).size();
    const std::string answer = requests > 0 ? wire::pack(stacks()) : "";
    for (std::size_t count = 0; count < requests; ++count) socket_.send(answer);
  }

  void judge_progress(Seconds now) {
    const Seconds limit = job().timeout + Seconds(extra_seconds);
    if (has_progressed.exchange(false)) progressed_at_ = now;
    const bool is_stalled = now - progressed_at_ > limit;
    if (is_stalled == std::exchange(was_stalled_, is_stalled)) return;
    if (has_launcher_) {
      const auto milliseconds = static_cast<int>(std::clamp(limit.count() * 1e3, 1.0, 2e9));
      launcher_.send(StallReport{is_stalled ? milliseconds : 0}.as_report());
    } else if (is_stalled) {
      print(concat("warning: this rank has made no progress for ", limit.count(), " s"));
    }
  }

  std::string stacks() {
    const auto native = [thread = job().thread, this] {
      const bool lives = syscall(SYS_tgkill, process_, thread, 0) == 0;
      return native_stack(lives ? thread : process_);
    };
    const std::lock_guard lock(interpreter_mutex_);
    const Interpreter interpreter = current_interpreter;
    return (interpreter != nullptr ? interpreter(native) : native()).substr(0, kLongestStacks);
  }

  void print(const std::string& heading) {
    for (const std::string& text : merge_stacks(heading, {{job().rank, stacks()}}))
      std::fputs(concat("allstep: ", without_escapes(text), '\n').c_str(), stderr);
  }

  const pid_t process_ = getpid();
  const StatusChannel launcher_;
  std::mutex interpreter_mutex_;
  std::mutex mutex_;
  Job job_;
  bool is_running_ = false;
  bool has_launcher_ = false;  ///< Constant once the thread runs.

  // The thread's own.
  net::Socket socket_;
  Seconds progressed_at_{0};
  Seconds quiet_until_{0};
  bool was_stalled_ = false;
};

}  // namespace

void serve_launcher() { Reporter::of_this_process().serve_launcher(); }

void watch_progress(int rank, int size, Seconds timeout) {
  Reporter::of_this_process().watch_progress(rank, size, timeout);
}

void note_progress() { expect_long_work(Seconds(0)); }

void expect_long_work(Seconds extra) {
  has_progressed.store(true, std::memory_order_relaxed);
  extra_seconds.store(extra.count(), std::memory_order_release);
}

void note_awaited() { is_awaited = true; }

void set_interpreter(Interpreter interpreter) {
  Reporter::of_this_process().set_interpreter(interpreter);
}

}  // namespace allstep::detail::stacks
