#include "trainer/report/callback.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <thread>
#include <utility>

#include "common/programs.h"
#include "common/seconds.h"
#include "trainer/config/render.h"
#include "trainer/report/files.h"
#include "trainer/report/output_folder.h"
#include "trainer/report/python_script.h"

namespace allstep::trainer {
namespace {

/// Schedulers kill a job soon after they have asked it to stop.
constexpr double kSecondsAfterAStop = 5;
/// Beyond the process's own deadline, for it to report what is left and to exit.
constexpr double kSecondsToExit = 3;

const Entry& callback_entry(const Config& config) {
  return *config.document.find("output.callback");
}

/// The callback's file as an absolute path, or its module's name.
std::string place_of_callback(const Config& config) {
  const std::string& callback = config.output.callback;
  std::string place = callback.substr(0, callback.rfind(':'));
  if (!detail::names_python_file(callback)) return place;
  Path file;
  Entry{.value = {place}, .folder = callback_entry(config).folder}.read(file);
  return file;
}

/// Starts a program with `input` as its stdin, in a session of its own: a signal for the job must
/// not cut a call short.
pid_t spawn_in_own_session(std::vector<std::string> command, int input) {
  std::vector<char*> words(command.size() + 1);
  std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t pid = 0;
  const int error = ::posix_spawn(&pid, words[0], &files, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0)
    throw Error(concat("cannot start ", command[0], ": ", std::generic_category().message(error)));
  return pid;
}

}  // namespace

void CallbackProcess::require_file(const Config& config) {
  const Path file = place_of_callback(config);
  if (detail::names_python_file(config.output.callback) && !is_present(file))
    refuse(callback_entry(config).origin, ": output.callback: there is no file ", short_path(file));
}

void CallbackProcess::check(const Config& config) {
  require_file(config);
  if (!CallbackProcess(config, {{"only_import", true}}).finish())
    refuse(callback_entry(config).origin, ": output.callback cannot be imported");
}

CallbackProcess::CallbackProcess(const Config& config, const Identity& identity, bool fresh)
    : CallbackProcess(config, {{"identity", identity}, {"fresh", fresh}}) {}

CallbackProcess::CallbackProcess(const Config& config, Json request)
    : timeout_(config.output.callback_timeout) {
  try {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      detail::throw_errno("make a socket");
    socket_ = detail::FileDescriptor(ends[0]);
    const detail::FileDescriptor theirs(ends[1]);
    pid_ = spawn_in_own_session(
        {detail::find_python(), "-u", find_python_script("callback_feed.py")}, theirs.get());
  } catch (const Error& error) {
    refuse(callback_entry(config).origin, ": output.callback needs Python: ", error.what());
  }
  const OutputPaths paths{config.output.dir};
  const std::string& callback = config.output.callback;
  request.update({{"place", place_of_callback(config)},
                  {"name", callback.substr(callback.rfind(':') + 1)},
                  {"search", callback_entry(config).folder.string()},
                  {"timeout", timeout_},
                  {"folder", paths.folder.string()},
                  {"metrics", paths.metrics.string()},
                  {"journal", paths.callback_journal.string()},
                  {"config", Json::parse(render_json(config))}});
  send(request);
}

CallbackProcess::~CallbackProcess() {
  try {
    finish(std::min(timeout_, kSecondsAfterAStop));
  } catch (...) {  // NOLINT(bugprone-empty-catch): the process ends by itself once the job has.
  }
}

void CallbackProcess::send(const Json& message) const {
  const std::string line = json_text(message) + "\n";
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t sent = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;  // The process has died, which finish() reports.
    rest.remove_prefix(std::max<ssize_t>(sent, 0));
  }
}

bool CallbackProcess::finish(double seconds) {
  const pid_t pid = std::exchange(pid_, 0);
  if (pid == 0) return true;
  send(seconds);
  const auto deadline =
      std::chrono::steady_clock::now() + detail::Seconds(seconds + kSecondsToExit);
  int status = 0;
  while (::waitpid(pid, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() >= deadline) {
      ::kill(-pid, SIGKILL);
      ::waitpid(pid, nullptr, WNOHANG);
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return status == 0;
}

}  // namespace allstep::trainer
