#include "launcher/cli/flags.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cxxopts.hpp>

#include "common/host.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

struct Flag {
  const char* group;
  /// "name" or "letter,name".
  std::string_view names;
  /// What the value is called in the help. A switch has none.
  const char* value;
  const char* help;
  const char* fallback = nullptr;

  std::string name() const { return std::string(names.substr(names.find(',') + 1)); }
  bool has_letter(char letter) const { return names[1] == ',' && names[0] == letter; }
};

constexpr auto kFlags = std::to_array<Flag>({
    {"Worker", "n,nproc-per-node", "N",
     "Workers on this node: a number, gpu, cpu or auto (default: one for each GPU; without GPUs 1 "
     "for run and 2 otherwise)"},
    {"Worker", "max-restarts", "N",
     "How often to start all workers again after a failure, or with --min-ranks to replace one",
     "0"},
    {"Worker", "min-ranks", "M", "When a rank is lost the others go on, while there are M of them"},
    {"Worker", "shutdown-timeout", "SECONDS",
     "Grace period between a request to stop and SIGKILL (default: 30)"},
    {"Worker", "signals-to-handle", "LIST",
     "Signals that are forwarded and end the job, besides SIGUSR1",
     "SIGTERM,SIGINT,SIGHUP,SIGQUIT"},
    {"Worker", "virtual-local-rank", nullptr, "Give each worker LOCAL_RANK=0 and only its own GPU"},
    {"Worker", "numa-binding", "MODE",
     "Bind each worker to CPUs near its GPU: node, socket, exclusive or core-complex"},
    {"Worker", "role", "NAME", "The workers' ROLE_NAME", "default"},

    {"Program", "m,module", nullptr, "PROGRAM is a Python module"},
    {"Program", "no-python", nullptr, "PROGRAM is not for Python (default: decided from the file)"},
    {"Program", "run-path", nullptr, "PROGRAM is for Python, whatever it looks like"},

    {"Node", "nnodes", "N|MIN:MAX", "Number of nodes, each with a launcher", "1"},
    {"Node", "rdzv-backend", "NAME",
     "static: nodes have fixed ranks; c10d: ranks are dealt out (default: c10d with a node range, "
     "or with --rdzv-endpoint and no --node-rank)"},
    {"Node", "node-rank", "N", "This node's rank in a static job", "0"},
    {"Node", "master-addr", "HOST", "Node 0 of a static job", "127.0.0.1"},
    {"Node", "master-port", "PORT", "Its port (default: 29500; for one node any free port)"},
    {"Node", "rdzv-endpoint", "HOST[:PORT]", "The node that coordinates (default port: 29400)"},
    {"Node", "rdzv-id", "ID", "The job's name, the same on all nodes"},
    {"Node", "rdzv-conf", "KEY=VALUE,...",
     "join_timeout, last_call_timeout, keep_alive_interval, keep_alive_max_attempt, is_host"},
    {"Node", "local-addr", "HOST",
     "MASTER_ADDR, if this node coordinates; a loopback address keeps the job off the network"},
    {"Node", "standalone", nullptr, "One node, a free port and a new job name"},
    {"Node", "hosts", "HOST[:N],...", "Start N workers on each of these hosts, through mpirun"},
    {"Node", "hostfile", "FILE", "The same from a file with lines HOST [slots=N]"},
    {"Node", "forward-env", "NAME,...",
     "More variables for those hosts; PREFIX* stands for many. May be repeated"},

    {"Log", "log-dir", "FOLDER", "Where log files go (default: a temporary folder)"},
    {"Log", "r,redirects", "STREAMS",
     "Send to files, not the console: 1 stdout, 2 stderr, 3 both, or by local rank 0:1,1:3", "0"},
    {"Log", "t,tee", "STREAMS", "Send to files and, with a prefix, to the console", "0"},
    {"Log", "log-line-prefix-template", "TEXT",
     "Prefix of every line; may hold ${rank}, ${local_rank}, ${role_name} and ${hostname}"},
    {"Log", "local-ranks-filter", "LIST", "Show only these local ranks on the console"},
    {"Log", "duplicate-stdout-filters", "LIST",
     "Copy lines with one of these texts to filtered_stdout.log"},
    {"Log", "duplicate-stderr-filters", "LIST", "The same for filtered_stderr.log"},

    {"Other", "monitor-interval", "SECONDS", "Always met: a worker's end is noticed at once"},
    {"Other", "start-method", "METHOD",
     "spawn, fork or forkserver; every worker is a new program with each", "spawn"},
    {"Other", "event-log-handler", "NAME", "Only null applies", "null"},
    {"Other", "logs-specs", "NAME", "Only default applies", "default"},
    {"Other", "print-completion", "SHELL", "Print a completion script for bash, zsh or tcsh"},
    {"Other", "h,help", nullptr, "Print this help"},
});

cxxopts::Options declare(const std::string& command, const std::string& description) {
  cxxopts::Options options("allstep " + command, description);
  for (const Flag& flag : kFlags) {
    auto value = flag.value != nullptr ? cxxopts::value<std::string>() : cxxopts::value<bool>();
    if (flag.fallback != nullptr) value->default_value(flag.fallback);
    options.add_options(flag.group)(std::string(flag.names), flag.help, value,
                                    flag.value != nullptr ? flag.value : "");
  }
  return options;
}

Words long_flags() {
  Words names;
  for (const Flag& flag : kFlags) names.push_back("--" + flag.name());
  return names;
}

const Flag* find_long(const std::string& name, bool abbreviated) {
  if (const auto exact = std::ranges::find(kFlags, name, &Flag::name); exact != kFlags.end()) {
    return &*exact;
  }
  if (!abbreviated) return nullptr;
  Words candidates = long_flags();
  std::erase_if(candidates,
                [&](const std::string& flag) { return !flag.starts_with("--" + name); });
  if (candidates.size() > 1) throw UsageError(concat("--", name, " could be ", join(candidates)));
  return candidates.empty() ? nullptr : find_long(candidates[0].substr(2), false);
}

/// A word such as --name, --name=value, -n, -n4 or -n=4.
struct Mention {
  const Flag* flag = nullptr;
  std::optional<std::string> value;
};

Mention recognise(const std::string& word, bool abbreviated) {
  if (word.size() < 2 || word[0] != '-') return {};
  Mention mention;
  if (word[1] == '-') {
    const auto equals = word.find('=');
    mention.flag = find_long(replace_all(word.substr(0, equals).substr(2), "_", "-"), abbreviated);
    if (equals != std::string::npos) mention.value = word.substr(equals + 1);
    return mention;
  }
  for (const Flag& flag : kFlags) {
    if (flag.has_letter(word[1])) mention.flag = &flag;
  }
  if (word.size() > 2) mention.value = word.substr(word[2] == '=' ? 3 : 2);
  return mention;
}

Words from_variables() {
  Words words;
  for (const Flag& flag : kFlags) {
    const std::string name = flag.name();
    if (name == "help" || name == "print-completion" || name.starts_with("host")) continue;
    std::string key = "PET_" + replace_all(name, "-", "_");
    for (char& letter : key) letter = static_cast<char>(std::toupper(letter));
    const auto value = environment_variable(key);
    if (!value) continue;
    if (flag.value != nullptr) {
      words.insert(words.end(), {"--" + name, *value});
    } else if (const auto number = to_number<int>(*value); !number) {
      throw UsageError(concat(key, " must be 0 or 1, not '", *value, "'"));
    } else if (*number != 0) {
      words.push_back("--" + name);
    }
  }
  return words;
}

}  // namespace

Flags::Flags(const Words& words, Style style, const Words& other_value_flags,
             const Words& command_flags) {
  // cxxopts gets our flags in one spelling. It cannot tell by itself where the program's begin.
  Words ours = from_variables();
  const bool before_program = style == Style::BeforeProgram;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "--" || (before_program && !word->starts_with('-'))) {
      rest_.insert(rest_.end(), before_program && *word == "--" ? word + 1 : word, words.end());
      break;
    }
    const bool last = word + 1 == words.end();
    const std::string name = word->substr(0, word->find('='));
    if (name.starts_with("--") && std::ranges::count(command_flags, name.substr(2)) > 0) {
      if (last && name == *word) throw UsageError(name + " needs a value");
      values_[name.substr(2)] = name == *word ? *++word : word->substr(name.size() + 1);
      continue;
    }
    auto [flag, value] = recognise(*word, before_program);
    if (flag == nullptr && before_program) {
      throw UsageError(concat("unknown flag ", name, suggest(name, long_flags())));
    }
    if (flag == nullptr) {
      rest_.push_back(*word);
      if (!last && std::ranges::count(other_value_flags, *word) > 0) rest_.push_back(*++word);
      continue;
    }
    ours.push_back("--" + flag->name());
    if (flag->value == nullptr) {
      if (value) throw UsageError(concat(ours.back(), " takes no value, but got ", *word));
      continue;
    }
    if (!value && (last || word[1].starts_with("--"))) {
      throw UsageError(concat(*word, " needs a value: ", flag->value));
    }
    ours.push_back(value ? *value : *++word);
  }
  std::vector<const char*> arguments{"allstep"};
  for (const auto& word : ours) arguments.push_back(word.c_str());
  auto options = declare("", "");
  const auto parsed = options.parse(static_cast<int>(arguments.size()), arguments.data());
  for (const auto& option : parsed.arguments()) {
    std::string& value = values_[option.key()];
    value = option.key() == "forward-env" && !value.empty() ? concat(value, ',', option.value())
                                                            : option.value();
  }
}

std::optional<std::string> Flags::given(const std::string& name) const {
  const auto found = values_.find(name);
  // Scripts pass an empty value to mean none, as in --rdzv-endpoint="$ENDPOINT".
  if (found == values_.end() || found->second.empty()) return std::nullopt;
  return found->second;
}

std::string Flags::text(const std::string& name) const {
  const char* fallback = find_long(name, false)->fallback;
  return given(name).value_or(fallback != nullptr ? fallback : "");
}

bool Flags::on(const std::string& name) const { return values_.contains(name); }

Words Flags::spelled_out(const Words& names) const {
  Words words;
  for (const auto& name : names) {
    const auto value = given(name);
    if (!value) continue;
    const bool is_switch = find_long(name, false)->value == nullptr;
    words.push_back(is_switch ? "--" + name : concat("--", name, '=', *value));
  }
  return words;
}

std::string flags_help(const std::string& command, const std::string& arguments,
                       const std::string& description) {
  Words groups{"Worker", "Program", "Node", "Log", "Other"};
  if (command != "run" && command != "verify") std::erase(groups, "Program");
  return declare(command, description).custom_help(arguments).set_width(100).help(groups) +
         "\nFlags may be spelled with underscores. PET_<FLAG> variables give their defaults.\n";
}

std::string completion_script(const std::string& shell, const Words& commands) {
  const std::string first = join(commands, " ");
  const std::string flags = join(long_flags(), " ");
  if (shell == "bash") {
    return concat("_allstep() {\n  local word=${COMP_WORDS[COMP_CWORD]} choices=\n",
                  "  [[ $COMP_CWORD == 1 ]] && choices='", first, "'\n",
                  "  [[ $word == -* ]] && choices='", flags, "'\n",
                  "  COMPREPLY=($(compgen -W \"$choices\" -- \"$word\"))\n}\n",
                  "complete -o default -F _allstep allstep\n");
  }
  if (shell == "zsh") {
    return concat("#compdef allstep\nif (( CURRENT == 2 )); then compadd ", first,
                  "\nelif [[ $PREFIX == -* ]]; then compadd -- ", flags, "\nelse _files; fi\n");
  }
  if (shell == "tcsh") {
    return concat("complete allstep 'p/1/(", first, ")/' 'C/-/(", flags, ")/' 'p/*/f/'\n");
  }
  throw UsageError(concat("--print-completion knows bash, zsh and tcsh, not '", shell, "'"));
}

}  // namespace allstep::launcher
