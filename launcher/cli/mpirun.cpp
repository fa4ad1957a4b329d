#include "launcher/cli/mpirun.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <limits>
#include <set>

#include "common/address.h"
#include "common/file.h"
#include "common/host.h"
#include "common/text.h"
#include "common/user_file.h"
#include "launcher/cli/options.h"
#include "launcher/cli/program.h"
#include "launcher/job/mpi_workers.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

constexpr std::size_t kLongestHostfile = 1 << 20;

constexpr const char* kWordsVariable = "ALLSTEP_MPI_WORDS";

constexpr std::string_view kAlwaysForwarded =
    "PATH,LD_LIBRARY_PATH,ALLSTEP_*,PYTHON*,TORCH*,PYTORCH_*,TRITON_*,HF_*,OMP_*,MKL_*,"
    "CUDA_*,CUBLAS*,CUDNN_*,NVIDIA_TF32_OVERRIDE,NCCL_*,GLOO_*,FI_*,OFI_*,UCX_*";

/// mpirun passes on to other hosts only the variables that it is told to.
Words forwarded_variables(const Flags& flags, const Environment& environment) {
  std::set<std::string> names;
  const auto add = [&](std::string_view pattern) {
    const bool is_prefix = pattern.ends_with('*');
    if (is_prefix) pattern.remove_suffix(1);
    bool any = false;
    for (const auto& [name, value] : environment) {
      if (is_prefix ? !name.starts_with(pattern) : name != pattern) continue;
      names.insert(name);
      any = true;
    }
    return any;
  };
  for (const auto& pattern : split(kAlwaysForwarded, ",")) add(pattern);
  for (const auto& pattern : split(flags.text("forward-env"), ", ")) {
    if (pattern.find_first_of("=*") < pattern.size() - 1 || pattern == "*" ||
        pattern.ends_with('=')) {
      throw UsageError(
          concat("--forward-env: '", pattern,
                 "' is not NAME or PREFIX*; the values are those of this environment"));
    }
    if (!add(pattern)) say(concat("warning: --forward-env: ", pattern, " is not set"));
  }
  return {names.begin(), names.end()};
}

Host parse_host(std::string_view text, const std::string& where) {
  auto [name, workers] = parse_endpoint(text, where);
  if (workers)
    parse_integer(concat(*workers), where + ": a host's workers", 1, kMostWorkersPerNode);
  return {name, workers.value_or(0)};
}

void add_host(std::vector<Host>& hosts, const Host& host) {
  const auto known = std::ranges::find(hosts, host.name, &Host::name);
  if (known == hosts.end()) {
    hosts.push_back(host);
  } else {
    known->workers = std::max(known->workers, 1) + std::max(host.workers, 1);
  }
}

std::vector<Host> chosen_hosts(const Flags& flags) {
  const auto list = flags.given("hosts");
  const auto path = flags.given("hostfile");
  if (list && path) throw UsageError("--hosts and --hostfile exclude each other");
  if (!list && !path) return {{"localhost"}};
  if (list) return parse_hosts(*list);
  const auto text = try_read_file(*path, kLongestHostfile + 1);
  if (!text) throw UsageError(concat("--hostfile: cannot open ", *path));
  if (text->size() > kLongestHostfile) throw UsageError(*path + " is larger than 1 MiB");
  return parse_hostfile(*text, *path);
}

/// mpirun gives every rank a terminal as stdout and none as stderr, whatever the user has.
int terminal_columns() {
  winsize window{};
  if (isatty(STDERR_FILENO) != 1 || ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0) return 0;
  return window.ws_col > 0 ? window.ws_col : 80;
}

/// Encodes words as one line that neither mpirun nor a remote shell interprets.
std::string pack(const Words& words) {
  std::string packed;
  for (const auto& word : words) packed += to_hex(word) + '.';
  return packed;
}

Words unpack(std::string_view packed) {
  Words words(1);
  for (std::size_t at = 0; at + 1 < packed.size();) {
    if (packed[at] == '.') {
      words.emplace_back();
      ++at;
    } else {
      words.back() += static_cast<char>(std::stoi(std::string(packed.substr(at, 2)), nullptr, 16));
      at += 2;
    }
  }
  return words;
}

Words mpirun_and_settings() {
  const auto mpirun = find_on_path("mpirun");
  if (!mpirun) {
    throw ExitError("--hosts, --hostfile and the mpi backend need Open MPI's mpirun on PATH",
                    kNotFoundCode);
  }
  Words command{*mpirun, "--bind-to", "none", "--oversubscribe"};
  if (geteuid() == 0) command.emplace_back("--allow-run-as-root");
  return command;
}

/// How a launcher below mpirun finds the one above.
Rendezvous launcher_above(const std::string& variable) {
  const Words words = split(variable, " ");
  if (words.size() < 3) throw UsageError("mpi-rank is for allstep's own use");
  Rendezvous rendezvous{.port = parse_integer(words[1], "a port", 1, 65535), .secret = words[0]};
  if (words[2] != to_hex(host_identity()) && words.size() > 3) {
    rendezvous.host = words[3];
    rendezvous.other_addresses.assign(words.begin() + 4, words.end());
  }
  return rendezvous;
}

}  // namespace

std::vector<Host> parse_hosts(std::string_view list) {
  std::vector<Host> hosts;
  for (const auto& item : split(list, ",")) add_host(hosts, parse_host(item, "--hosts"));
  if (hosts.empty()) throw UsageError("--hosts names no host");
  return hosts;
}

std::vector<Host> parse_hostfile(std::string_view text, const std::string& path) {
  std::vector<Host> hosts;
  std::istringstream stream{std::string(decode_text(path, text))};
  int number = 0;
  for (std::string line; std::getline(stream, line);) {
    const std::string where = concat(path, ':', ++number);
    const Words words = split(line.substr(0, line.find('#')), " \t=");
    if (words.empty()) continue;
    Host host = parse_host(words[0], where);
    for (std::size_t i = 1; i < words.size(); i += 2) {
      const bool known = words[i] == "slots" || words[i] == "max_slots" || words[i] == "max-slots";
      if (!known || i + 1 == words.size()) {
        throw UsageError(concat(where, ": expected HOST or HOST slots=N, not '", trim(line), "'"));
      }
      const int slots = parse_integer(words[i + 1], where + ": slots", 1, kMostWorkersPerNode);
      if (words[i] == "slots" || host.workers == 0) host.workers = slots;
    }
    add_host(hosts, host);
    if (std::ssize(hosts) > kMostNodes) throw UsageError(where + ": too many hosts");
  }
  if (hosts.empty()) throw UsageError(path + " names no host");
  return hosts;
}

JobSpec through_mpirun(const Flags& flags, const JobSpec& job) {
  std::vector<Host> hosts = chosen_hosts(flags);
  const bool listed = flags.given("hosts") || flags.given("hostfile");
  const int nodes = job.rendezvous.max_nodes;
  if (nodes > 1 && !listed) {
    throw UsageError("MPI cannot join launchers that were started apart; give one of them --hosts");
  }
  if (listed &&
      (flags.given("rdzv-endpoint") || flags.on("standalone") || flags.text("node-rank") != "0" ||
       (flags.given("nnodes") &&
        (nodes != std::ssize(hosts) || job.rendezvous.min_nodes != nodes)))) {
    throw UsageError(
        "with --hosts or --hostfile one launcher starts all nodes, so --nnodes, --node-rank, "
        "--rdzv-endpoint and --standalone cannot apply");
  }
  int world_size = 0;
  for (Host& host : hosts) {
    if (host.workers == 0 || flags.given("nproc-per-node")) host.workers = job.workers;
    world_size += host.workers;
  }

  const Rendezvous& asked = job.rendezvous;
  JobSpec outer{.environment = job.environment,
                .workers = world_size,
                .rendezvous = {.host = asked.host,
                               .local_addr = asked.local_addr,
                               .run_id = asked.run_id,
                               .join_timeout = asked.join_timeout,
                               .heartbeat = asked.heartbeat,
                               .silence = asked.silence},
                .max_restarts = job.max_restarts,
                .grace = job.grace,
                .forwarded_signals = job.forwarded_signals,
                .own_program = job.own_program,
                .logs = {.merge_errors = job.logs.merge_errors},
                .layer = Layer::AboveMpirun,
                .mpirun = mpirun_and_settings(),
                .hosts = hosts};
  if (flags.given("master-port") || nodes == 1) outer.rendezvous.port = job.rendezvous.port;
  // The ranks' launchers on this host call back over loopback, so no other host need reach the
  // port.
  if (!listed && asked.local_addr.empty() && asked.host == Rendezvous().host)
    outer.rendezvous.local_addr = asked.host;
  if (hosts.size() > 1 && !flags.given("master-addr")) {
    outer.rendezvous.host = hosts[0].name == "localhost" ? host_name() : hosts[0].name;
  }
  // Open MPI 4 and 5 would kill the others a second after a rank has failed, or saved and stopped.
  outer.environment["OMPI_MCA_orte_abort_on_non_zero_status"] = "0";
  outer.environment["PRTE_MCA_state_base_error_non_zero_exit"] = "0";
  outer.environment["TORCHELASTIC_RUN_ID"] = asked.run_id;

  const Words passed_on = flags.spelled_out(
      {"shutdown-timeout", "signals-to-handle", "virtual-local-rank", "numa-binding", "role",
       "log-dir", "redirects", "tee", "log-line-prefix-template", "local-ranks-filter",
       "duplicate-stdout-filters", "duplicate-stderr-filters"});
  // The words go in a variable: among its arguments mpirun would act on ":" and "--mca".
  Words inner = passed_on;
  inner.emplace_back("--");
  inner.insert(inner.end(), job.command.begin(), job.command.end());
  outer.environment[kWordsVariable] = pack(inner);
  Words exported{"-x", kMpiLauncherVariable};
  for (const auto& name : forwarded_variables(flags, outer.environment)) {
    exported.insert(exported.end(), {"-x", name});
  }

  Words& command = outer.command;
  for (int node = 0, first_rank = 0; node < std::ssize(hosts); ++node) {
    const auto& [name, workers] = hosts[node];
    if (node > 0) command.emplace_back(":");
    command.insert(command.end(), {"-np", concat(workers)});
    if (listed) command.insert(command.end(), {"--host", name});
    command.insert(command.end(), exported.begin(), exported.end());
    command.insert(command.end(), {own_executable(), "mpi-rank", concat(first_rank),
                                   concat(workers), concat(terminal_columns()),
                                   concat(job.own_program), concat(job.worker_timeout.count())});
    first_rank += workers;
  }
  return outer;
}

JobSpec job_below_mpirun(const Words& words) {
  const auto packed = environment_variable(kWordsVariable);
  if (!packed || words.size() != 5) throw UsageError("mpi-rank is for allstep's own use");
  const auto number = [](const std::string& text) {
    return parse_integer(text, "a value for mpi-rank", 0, std::numeric_limits<int>::max());
  };
  const Flags flags(unpack(*packed), Flags::Style::BeforeProgram);
  JobSpec job = job_from_flags(flags, {.one_per_gpu = false});
  job.command = flags.rest();
  job.environment.erase(kWordsVariable);
  job.environment.erase(kMpiLauncherVariable);
  job.rendezvous = launcher_above(environment_variable(kMpiLauncherVariable).value_or(""));
  job.rendezvous.run_id = environment_variable("TORCHELASTIC_RUN_ID").value_or("none");
  job.layer = Layer::BelowMpirun;
  job.rank = number(environment_variable("OMPI_COMM_WORLD_RANK").value_or(""));
  job.local_rank = job.rank - number(words[0]);
  job.workers = number(words[1]);
  job.logs.columns = number(words[2]);
  job.own_program = number(words[3]) != 0;
  job.worker_timeout = Duration(number(words[4]));
  job.forwarded_signals.push_back(SIGTERM);
  try {
    if (job.command.empty() || job.local_rank < 0 || job.local_rank >= job.workers) {
      throw Error("mpirun has placed the ranks otherwise than it was asked to");
    }
    share_machine(flags, job);
  } catch (const Error& error) {
    job.obstacle = Finish{exit_code_of(error), error.what()};
  }
  return job;
}

}  // namespace allstep::launcher
