#include "launcher/cli/verify.h"

#include "launcher/cli/config.h"
#include "launcher/cli/options.h"
#include "launcher/process/posix.h"
#include "launcher/verify/trials.h"

namespace allstep::launcher {
namespace {

constexpr const char* kDefaultSteps = "6";
constexpr int kMostSteps = 10'000;

void confine_to_this_machine(const Flags& flags, JobSpec& job) {
  if (const Words unused = flags.spelled_out({"nnodes", "hosts", "hostfile"}); !unused.empty()) {
    say(concat("warning: verify runs on this machine alone, whatever ", join(unused), " says"));
  }
  job.rendezvous = {};
  job.max_restarts = 0;
  job.min_ranks = 0;
  job.logs.merge_errors = true;
  job.environment.erase("ALLSTEP_BACKEND");
  if (verifies_config(flags)) {
    job.command.insert(job.command.end(), {"--set", "distributed.backend=auto"});
  }
  // Compiled code draws its own dropout masks, and TF32 would hide all but gross mistakes.
  job.environment["TORCH_COMPILE_DISABLE"] = "1";
  job.environment["NVIDIA_TF32_OVERRIDE"] = "0";
  job.environment["WANDB_MODE"] = "disabled";
  share_machine(flags, job);
}

}  // namespace

Flags verify_flags(const Words& arguments) {
  const Words own{"steps", "hide"};
  try {
    Flags for_config(arguments, Flags::Style::AmongOthers, kTrainerValueFlags, own);
    if (verifies_config(for_config)) return for_config;
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): it may be about a program's flag.
  }
  return {arguments, Flags::Style::BeforeProgram, {}, own};
}

bool verifies_config(const Flags& flags) {
  return !flags.on("module") && config_path(flags.rest()).extension() == ".toml";
}

int verify(const Flags& flags, const std::function<JobSpec()>& make_job) {
  try {
    const int steps =
        parse_integer(flags.given("steps").value_or(kDefaultSteps), "--steps", 2, kMostSteps);
    JobSpec job = make_job();
    if (job.workers < 2) {
      if (flags.given("nproc-per-node")) throw UsageError("verify needs -n 2 or more");
      job.workers = 2;
    }
    confine_to_this_machine(flags, job);
    const Words hidden = split(flags.given("hide").value_or(""), ",");
    const Trials trials(job, {steps, verifies_config(flags), {hidden.begin(), hidden.end()}});
    const Verdict verdict = judge(job.workers, [&](Trial::Role role) { return trials.run(role); });
    print(verdict.report);
    return verdict.outcome;
  } catch (const std::exception& error) {
    say(error.what());
    // Exit code 1 would say that the ranks differ.
    const int code = exit_code_of(error);
    return code > signal_code(0) ? code : Verdict::CannotTell;
  }
}

}  // namespace allstep::launcher
