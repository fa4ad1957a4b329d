#include "trainer/config/arguments.h"

// A comma in a value or a path is text. Without regular expressions, cxxopts also builds and
// starts faster.
#define CXXOPTS_VECTOR_DELIMITER '\0'
#define CXXOPTS_NO_REGEX
#include <algorithm>
#include <array>
#include <cxxopts.hpp>
#include <utility>

#include "trainer/config/render.h"

namespace allstep::trainer {
namespace {

constexpr std::array<std::string_view, 5> kCommands{"train", "eval", "predict", "check", "init"};

struct Flag {
  std::string name;
  /// Empty for a switch.
  std::string placeholder;
  std::string help;
  std::vector<Command> commands;
};

std::vector<Flag> flags() {
  using enum Command;
  return {
      {"set",
       "KEY=VALUE",
       "Override a key of the config, as in train.epochs=5; may be repeated",
       {Train, Eval, Predict, Check, Init}},
      {"restart", "", "Start over, in place of resuming the job in output.dir", {Train}},
      {"trace", "", "Write a Chrome trace of all ranks to trace.json in output.dir", {Train}},
      {"weights",
       "FILE",
       "A safetensors file, a model's folder or a checkpoint's (default: model.safetensors in "
       "output.dir)",
       {Eval, Predict}},
      {"as-configured",
       "",
       "Go by the config alone, not by the job that trained the weights",
       {Eval, Predict}},
      {"input",
       "PATH",
       "Data to use (default: the test data, else the validation data)",
       {Eval, Predict}},
      {"output",
       "FILE",
       "Where to write: .csv, .jsonl, or .safetensors for the model's raw outputs "
       "(default: predictions.csv in output.dir)",
       {Predict}},
      {"kind",
       "KIND",
       concat("The kind of job: ", join(template_kinds()),
              " (default: images). With table, TABLE is the file to train on"),
       {Init}},
  };
}

/// With `only`, the flags of that command and no others.
cxxopts::Options make_options(const std::string& program, std::optional<Command> only) {
  // People start the launcher, which starts our own worker.
  const bool launched = only && only != Command::Train && program == "allstep-train";
  cxxopts::Options options(launched ? concat("allstep ", kCommands[static_cast<std::size_t>(*only)])
                                    : program);
  options.custom_help(only == Command::Init ? "[TABLE] [CONFIG] [OPTION...]" : "CONFIG [OPTION...]")
      .positional_help("")
      .set_width(100);
  auto add = options.add_options();
  for (const Flag& flag : flags()) {
    if (only && std::ranges::count(flag.commands, *only) == 0) continue;
    if (flag.placeholder.empty()) {
      add(flag.name, flag.help);
    } else {
      add(flag.name, flag.help, cxxopts::value<std::string>(), flag.placeholder);
    }
  }
  if (!launched) {
    add("command", concat("One of ", join(kCommands)),
        cxxopts::value<std::string>()->default_value("train"), "NAME");
  }
  add("h,help", "Print this help");
  add("config", "", cxxopts::value<std::string>());
  options.parse_positional("config");
  return options;
}

Arguments interpret(const cxxopts::ParseResult& parsed, const std::string& program) {
  Arguments arguments;
  const auto& name = parsed["command"].as<std::string>();
  const auto* found = std::ranges::find(kCommands, name);
  if (found == kCommands.end())
    refuse("--command must be one of ", join(kCommands), ", not ", name);
  arguments.command = static_cast<Command>(found - kCommands.begin());
  if (parsed.count("help") > 0) {
    arguments.help = make_options(program, arguments.command).help();
    return arguments;
  }
  const bool names_table = arguments.command == Command::Init && parsed.count("kind") > 0 &&
                           parsed["kind"].as<std::string>() == "table";
  const std::vector<std::string>& more = parsed.unmatched();
  if (const std::size_t allowed = names_table ? 1 : 0; more.size() > allowed)
    refuse("unexpected argument ", more[allowed], "; each override needs its own --set");
  for (const Flag& flag : flags()) {
    if (parsed.count(flag.name) > 0 && std::ranges::count(flag.commands, arguments.command) == 0) {
      refuse("--", flag.name, " does not apply to ", name);
    }
  }
  for (const cxxopts::KeyValue& given : parsed.arguments()) {
    const std::string& flag = given.key();
    if (flag == "set") arguments.assignments.push_back(given.value());
    if (flag == "config") arguments.config = given.value();
    if (flag == "kind") arguments.kind = given.value();
    if (flag == "weights") arguments.weights = given.value();
    if (flag == "input") arguments.input = given.value();
    if (flag == "output") arguments.output = given.value();
  }
  arguments.restart = parsed["restart"].as<bool>();
  arguments.as_configured = parsed["as-configured"].as<bool>();
  arguments.trace = parsed["trace"].as<bool>();
  if (names_table) {
    arguments.table = std::exchange(arguments.config, more.empty() ? "" : more[0]);
    if (arguments.table.empty() || arguments.table.extension() == ".toml")
      refuse("name the table first, as in allstep init --kind table data.csv job.toml");
  }
  if (arguments.config.empty()) {
    if (arguments.command != Command::Init) refuse("name a config file; allstep init writes one");
    arguments.config = "job.toml";
  }
  return arguments;
}

}  // namespace

Arguments parse_arguments(int argc, const char* const* argv) {
  const std::string program = Path(argv[0]).filename();
  try {
    return interpret(make_options(program, std::nullopt).parse(argc, argv), program);
  } catch (const cxxopts::exceptions::exception& error) {
    refuse(error.what(), "; see --help");
  }
}

}  // namespace allstep::trainer
