#include "launcher/cli/mpirun.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "common/file.h"
#include "common/host.h"
#include "common/socket.h"
#include "common/text.h"
#include "common/worker_variables.h"
#include "launcher/cli/options.h"
#include "launcher/cli/program.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kLongestHostfile = 1 << 20;

/// mpirun passes on to other hosts only the variables that it is told to.
bool is_forwarded(const std::string& name) {
  for (const char* prefix :
       {"ALLSTEP_", "NCCL_", "GLOO_", "TORCH", "PYTORCH_", "PYTHON", "OMP_", "MKL_", "HF_"}) {
    if (name.starts_with(prefix)) return true;
  }
  return name == "PATH" || name == "LD_LIBRARY_PATH" || name == "CUDA_VISIBLE_DEVICES";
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

/// Words as one line of text that nothing on the way takes for anything else.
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

}  // namespace

std::vector<Host> parse_hosts(std::string_view list) {
  std::vector<Host> hosts;
  for (const auto& item : split(list, ",")) add_host(hosts, parse_host(item, "--hosts"));
  if (hosts.empty()) throw UsageError("--hosts names no host");
  return hosts;
}

std::vector<Host> parse_hostfile(std::string_view text, const std::string& path) {
  if (contains(text, std::string_view("\0", 1))) {
    throw UsageError(path + " is not plain text; save it as UTF-8");
  }
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  const std::string lines = replace_all(replace_all(std::string(text), "\r\n", "\n"), "\r", "\n");
  std::vector<Host> hosts;
  std::istringstream stream(lines);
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

  JobSpec outer{.command = mpirun_and_settings(),
                .environment = job.environment,
                .rendezvous = {.host = job.rendezvous.host,
                               .local_addr = job.rendezvous.local_addr,
                               .run_id = job.rendezvous.run_id},
                .max_restarts = job.max_restarts,
                // The launchers below keep the grace period; this one only backs them up.
                .grace = job.grace + 5s,
                .forwarded_signals = job.forwarded_signals,
                .own_program = job.own_program,
                .logs = {.merge_errors = job.logs.merge_errors},
                .layer = Layer::AboveMpirun};
  if (flags.given("master-port") || nodes == 1) outer.rendezvous.port = job.rendezvous.port;
  if (hosts.size() > 1 && !flags.given("master-addr")) {
    outer.rendezvous.host = hosts[0].name == "localhost" ? host_name() : hosts[0].name;
  }
  outer.environment.try_emplace("OMPI_MCA_orte_execute_quiet", "1");

  Words exported{
      "-x", "MASTER_ADDR",        "-x", "MASTER_PORT", "-x", "TORCHELASTIC_RESTART_COUNT",
      "-x", "TORCHELASTIC_RUN_ID"};
  for (const auto& [name, value] : job.environment) {
    if (is_forwarded(name)) exported.insert(exported.end(), {"-x", name});
  }
  const Words passed_on = flags.spelled_out(
      {"max-restarts", "shutdown-timeout", "signals-to-handle", "virtual-local-rank",
       "numa-binding", "role", "log-dir", "redirects", "tee", "log-line-prefix-template",
       "local-ranks-filter", "duplicate-stdout-filters", "duplicate-stderr-filters"});
  // The words go in a variable: among its arguments mpirun would act on ":" and "--mca".
  Words inner = passed_on;
  inner.emplace_back("--");
  inner.insert(inner.end(), job.command.begin(), job.command.end());
  outer.environment["ALLSTEP_MPI_WORDS"] = pack(inner);
  exported.insert(exported.end(), {"-x", "ALLSTEP_MPI_WORDS"});

  Words& command = outer.command;
  for (int node = 0, first_rank = 0; node < std::ssize(hosts); ++node) {
    const auto& [name, workers] = hosts[node];
    if (node > 0) command.emplace_back(":");
    command.insert(command.end(), {"-np", concat(workers)});
    if (listed) command.insert(command.end(), {"--host", name});
    command.insert(command.end(), exported.begin(), exported.end());
    command.insert(command.end(), {own_executable(), "mpi-rank", concat(node), concat(hosts.size()),
                                   concat(first_rank), concat(workers), concat(world_size),
                                   concat(terminal_columns()), concat(job.own_program)});
    first_rank += workers;
  }
  return outer;
}

JobSpec job_below_mpirun(const Words& words) {
  const auto packed = environment_variable("ALLSTEP_MPI_WORDS");
  if (!packed || words.size() != 7) throw UsageError("mpi-rank is for allstep's own use");
  const auto number = [](const std::string& text) {
    return parse_integer(text, "a value for mpi-rank", 0, 999'999'999);
  };
  const auto inherited = [&](const char* name) {
    return number(environment_variable(name).value_or(""));
  };
  const Flags flags(unpack(*packed), Flags::Style::BeforeProgram);
  JobSpec job = job_from_flags(flags, {.one_per_gpu = false});
  job.command = flags.rest();
  job.environment.erase("ALLSTEP_MPI_WORDS");
  job.environment[kLaunchVariable] = environment_variable(kLaunchVariable).value_or("");
  job.workers = number(words[3]);
  job.logs.columns = number(words[5]);
  job.own_program = number(words[6]) != 0;
  job.forwarded_signals.insert(job.forwarded_signals.end(), {SIGUSR2, SIGTERM});
  job.rendezvous.run_id = environment_variable("TORCHELASTIC_RUN_ID").value_or("none");
  job.layer = Layer::BelowMpirun;
  const int restarts = inherited("TORCHELASTIC_RESTART_COUNT");
  job.placement = {.generation = restarts,
                   .restarts = restarts,
                   .max_restarts = job.max_restarts,
                   .node_rank = number(words[0]),
                   .nodes = number(words[1]),
                   .first_rank = number(words[2]),
                   .world_size = number(words[4]),
                   .first_role_rank = number(words[2]),
                   .role_size = number(words[4]),
                   .master_addr = environment_variable("MASTER_ADDR").value_or(""),
                   .master_port = inherited("MASTER_PORT")};
  job.local_rank = inherited("OMPI_COMM_WORLD_RANK") - job.placement.first_rank;
  if (job.command.empty() || job.local_rank < 0 || job.local_rank >= job.workers) {
    throw Error("mpirun has placed the ranks otherwise than it was asked to");
  }
  share_machine(flags, job);
  return job;
}

}  // namespace allstep::launcher
