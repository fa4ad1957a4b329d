#include "trainer/commands/python_worker.h"

#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "common/programs.h"
#include "trainer/report/python_script.h"

namespace allstep::trainer {

bool names_python_task(const Document& document) {
  const Entry* entry = document.find("task.program");
  if (!entry) return false;
  std::string program;
  entry->read(program);
  return detail::names_python_file(program);
}

std::optional<std::string> key_for_python(const Config& config) {
  if (names_python_task(config.document)) return "task.program";
  if (!config.model.python.empty()) return "model.python";
  if (!config.data.tokenizer.empty()) return "data.tokenizer";
  if (config.data.is_table()) return "data.format";
  return std::nullopt;
}

void become_python_worker(const std::string& subject, int argc, const char* const* argv) {
  try {
    const std::string python = detail::find_python();
    const Path script = find_python_script("worker.py");
    std::vector<const char*> words{python.c_str(), "-u", script.c_str()};
    words.insert(words.end(), argv + 1, argv + argc);
    words.push_back(nullptr);
    ::execv(python.c_str(), const_cast<char* const*>(words.data()));
    throw Error(concat("cannot start ", python, ": ", std::generic_category().message(errno)));
  } catch (const Error& error) {
    refuse(subject, " needs Python: ", error.what());
  }
}

}  // namespace allstep::trainer
