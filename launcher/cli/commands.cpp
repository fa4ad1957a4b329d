#include "launcher/cli/commands.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "common/host.h"
#include "launcher/cli/config.h"
#include "launcher/cli/mpirun.h"
#include "launcher/cli/options.h"
#include "launcher/cli/program.h"
#include "launcher/cli/verify.h"
#include "launcher/job/node.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

struct Command {
  std::string_view name;
  const char* arguments;
  const char* summary;
};

constexpr auto kCommands = std::to_array<Command>({
    {"run", "[FLAGS] PROGRAM [ARGS]",
     "Start copies of a program or Python script, as torchrun does"},
    {"verify", "[FLAGS] PROGRAM|CONFIG",
     "Run a few steps on one rank and on several, and say whether they agree"},
    {"train", "CONFIG [FLAGS]", "Train the job that a config file describes, or resume it"},
    {"eval", "CONFIG [FLAGS]", "Evaluate a trained model"},
    {"predict", "CONFIG [FLAGS]", "Write a prediction for each input"},
    {"init", "[CONFIG] [FLAGS]", "Write a commented config"},
    {"check", "CONFIG [FLAGS]", "Validate a config and its data, and print the resolved job"},
    {"bench", "[FLAGS]", "Time the all-reduce and check its answers"},
    {"doctor", "", "Show what this installation and this machine can do"},
});

Words command_names() {
  Words names;
  for (const Command& command : kCommands) names.emplace_back(command.name);
  return names;
}

std::string overview() {
  std::string text =
      "allstep trains one model on many processes, and gets what one process would get.\n\n"
      "Usage:\n";
  for (const Command& command : kCommands) {
    std::string usage = concat(command.name, ' ', command.arguments);
    usage.resize(31, ' ');
    text += concat("  allstep ", usage, command.summary, '\n');
  }
  return text +
         "\nExamples:\n"
         "  allstep train job.toml -n 2 --set train.epochs=5\n"
         "  allstep run -n 8 train.py --lr 0.1\n"
         "  allstep run --nnodes 2:4 --rdzv-endpoint node1 --rdzv-id job7 --max-restarts 3 "
         "./train\n"
         "\nallstep COMMAND --help lists a command's flags, and allstep --version the version.\n";
}

/// Ours, then that of the program that gets the other flags.
int print_help(const Command& command, const std::string& companion) {
  print(flags_help(std::string(command.name), command.arguments, concat(command.summary, ".\n")));
  const auto program = companion.empty() ? std::nullopt : find_companion(companion);
  if (!program) return 0;
  print(concat("\nAll other flags go to ", companion, ":\n\n"));
  execute({*program, "--help"});
}

int launch(const Flags& flags, JobSpec job, const std::string& backend) {
  if (backend == "mpi" || flags.given("hosts") || flags.given("hostfile")) {
    if (job.min_ranks > 0) {
      say(concat(
          "warning: Open MPI cannot survive the loss of a rank, so --min-ranks falls back to ",
          "restarting all of them, ",
          job.max_restarts > 0 ? "as often as --max-restarts allows"
                               : "for which --max-restarts must be given too"));
    }
    return run_job(through_mpirun(flags, job));
  }
  if (flags.given("forward-env")) {
    say("warning: --forward-env has no effect without --hosts: workers inherit all variables");
  }
  share_machine(flags, job);
  return run_job(job);
}

std::string or_inherited(const std::string& choice, const char* variable_name) {
  return choice.empty() || choice == "auto" ? environment_variable(variable_name).value_or("auto")
                                            : choice;
}

JobSpec own_job(const Flags& flags, Words command, const ConfigPeek& peek) {
  if (const Words misplaced = flags.spelled_out({"module", "run-path"}); !misplaced.empty()) {
    throw UsageError(misplaced[0] + " applies only to allstep run");
  }
  const std::string backend = or_inherited(peek.backend, "ALLSTEP_BACKEND");
  const bool on_cpu =
      or_inherited(peek.device, "ALLSTEP_DEVICE") == "cpu" || backend == "shm" || backend == "mpi";
  JobSpec job = job_from_flags(flags, {.one_per_gpu = !on_cpu, .otherwise = 2});
  job.command = std::move(command);
  job.command.insert(job.command.end(), flags.rest().begin(), flags.rest().end());
  if (peek.timeout > 0.0)
    job.worker_timeout = parse_seconds(concat(*peek.timeout), "distributed.timeout");
  job.own_program = true;
  job.logs.merge_errors = true;
  return job;
}

int run_own_program(const Flags& flags, Words command, const ConfigPeek& peek) {
  return launch(flags, own_job(flags, std::move(command), peek),
                or_inherited(peek.backend, "ALLSTEP_BACKEND"));
}

std::string trainer_program(const ConfigPeek& peek) {
  return peek.program.empty() ? require_companion("allstep-train") : peek.program;
}

int run_trainer(const Command& command, const Flags& flags) {
  const std::string name(command.name);
  if (flags.rest().empty()) {
    throw UsageError(concat("allstep ", name, " needs a CONFIG; allstep init writes one"));
  }
  ConfigPeek peek = peek_at_config(flags.rest());
  Words worker{trainer_program(peek)};
  if (name != "train") worker.insert(worker.end(), {"--command", name});
  if (name != "check") return run_own_program(flags, worker, peek);
  worker.insert(worker.end(), flags.rest().begin(), flags.rest().end());
  execute(worker);
}

int run_bench(const Flags& flags) {
  const auto last = [&](const char* flag) {
    const Words values = values_of(flag, flags.rest());
    return values.empty() ? "" : values.back();
  };
  const ConfigPeek choice{.backend = last("--backend"), .device = last("--device")};
  return run_own_program(flags, {require_companion("allstep-bench")}, choice);
}

int run_verify(const Command& command, const Flags& flags) {
  if (flags.on("help")) return print_help(command, "") + print(kVerifyHelp);
  return verify(flags, [&] {
    if (verifies_config(flags)) {
      const ConfigPeek peek = peek_at_config(flags.rest());
      return own_job(flags, {trainer_program(peek)}, peek);
    }
    JobSpec job = job_from_flags(flags, {});
    job.command = user_command(flags, command.name);
    return job;
  });
}

int run_known(const Command& command, Words arguments) {
  if (command.name == "doctor") {
    if (arguments.empty()) return doctor();
    if (arguments[0] != "--help" && arguments[0] != "-h") {
      throw UsageError("allstep doctor takes no arguments");
    }
    return print(concat(command.summary, ".\n\nUsage:\n  allstep doctor\n"));
  }
  if (command.name == "init") {
    arguments.insert(arguments.begin(), {require_companion("allstep-train"), "--command", "init"});
    execute(arguments);
  }
  if (command.name == "verify") return run_verify(command, verify_flags(arguments));
  const bool run = command.name == "run";
  const bool bench = command.name == "bench";
  const Flags flags(arguments, run ? Flags::Style::BeforeProgram : Flags::Style::AmongOthers,
                    kTrainerValueFlags);
  if (flags.on("help")) {
    return print_help(command, run ? "" : bench ? "allstep-bench" : "allstep-train");
  }
  if (const auto shell = flags.given("print-completion")) {
    return print(completion_script(*shell, command_names()));
  }
  if (!run && command.name != "train" && command.name != "check" && flags.given("min-ranks")) {
    throw UsageError("--min-ranks applies only to allstep run and train");
  }
  if (bench) return run_bench(flags);
  if (!run) return run_trainer(command, flags);
  JobSpec job = job_from_flags(flags, {});
  job.command = user_command(flags);
  return launch(flags, std::move(job), or_inherited("", "ALLSTEP_BACKEND"));
}

}  // namespace

int run_command(const Words& words) {
  if (words.empty()) {
    write_all(STDERR_FILENO, overview());
    return kUsageCode;
  }
  const std::string& name = words[0];
  const Words arguments(words.begin() + 1, words.end());
  if (name == "help" && !arguments.empty()) return run_command({arguments[0], "--help"});
  if (name == "--help" || name == "-h" || name == "help") return print(overview());
  if (name == "--version") return print("allstep " ALLSTEP_VERSION "\n");
  if (name == "mpi-rank") return run_job(job_below_mpirun(arguments));
  const auto command = std::ranges::find(kCommands, name, &Command::name);
  if (command != kCommands.end()) return run_known(*command, arguments);
  const std::string hint = suggest(name, command_names());
  throw UsageError(concat("unknown command ", name, hint.empty() ? "; see allstep --help" : hint));
}

}  // namespace allstep::launcher
