#include "runtime/bootstrap/environment.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <vector>

#include "common/net.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

constexpr int kMostRanks = 1 << 20;
constexpr int kHighestPort = 65535;

template <typename Number>
std::optional<Number> parse(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

/// Reads variables, and says which one is at fault.
class Reader {
 public:
  explicit Reader(const Variables& variables) : variables_(variables) {}

  bool has(const std::string& name) const { return variables_(name).has_value(); }
  std::string text(const std::string& name) const { return variables_(name).value_or(""); }
  std::string shown(const std::string& name) const { return concat(name, '=', text(name)); }

  std::optional<int> number(const std::string& name, int least = 0, int most = kMostRanks) const {
    if (!has(name)) return std::nullopt;
    const auto value = parse<int>(text(name));
    if (!value || *value < least || *value > most) {
      throw Error(concat(shown(name), " is not a whole number from ", least, " to ", most));
    }
    return value;
  }

  void require(const std::string& needed, const std::string& because_of) const {
    if (has(needed)) return;
    throw Error(concat(shown(because_of), " is set but ", needed,
                       " is not; start the program with allstep run, torchrun, mpirun or srun, "
                       "or unset ",
                       because_of, " to run it alone"));
  }

  [[noreturn]] void contradict(const std::string& one, const std::string& other) const {
    throw Error(concat(shown(one), " contradicts ", shown(other)));
  }

 private:
  const Variables& variables_;
};

/// One launcher's names for the same four numbers.
struct Names {
  std::string rank, size, local_rank, local_size;
};

Environment read_ranks(const Reader& reader, const Names& names, Launcher launcher) {
  for (const std::string& name : {names.rank, names.size, names.local_rank, names.local_size}) {
    if (!reader.has(name)) continue;
    reader.require(names.rank, name);
    reader.require(names.size, name);
  }
  Environment found{launcher, *reader.number(names.rank), *reader.number(names.size, 1),
                    reader.number(names.local_rank), reader.number(names.local_size, 1)};
  if (found.rank >= found.size) reader.contradict(names.rank, names.size);
  if (found.local_rank >= found.size) reader.contradict(names.local_rank, names.size);
  if (found.local_size > found.size) reader.contradict(names.local_size, names.size);
  if (found.local_size && found.local_rank >= found.local_size) {
    reader.contradict(names.local_rank, names.local_size);
  }
  return found;
}

void read_master(const Reader& reader, Environment& found) {
  std::string address = reader.text("MASTER_ADDR");
  if (address.starts_with('[') && address.ends_with(']')) {
    address = address.substr(1, address.size() - 2);
  }
  if (!address.empty()) found.master_address = address;
  found.master_port = reader.number("MASTER_PORT", 1, kHighestPort).value_or(found.master_port);
}

/// The ranks of a job on one host need no port that another job could hold or another host reach.
void meet_locally(Environment& found) {
  found.master_address = concat("@allstep-", ::geteuid(), '-', std::hex, stable_hash(found.job));
}

/// "gpu[07-09,12],login" starts with "gpu07".
std::string first_host(std::string_view list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const std::size_t end = std::min(list.find(']', at), list.size());
    host += list.substr(at + 1, std::min(list.find_first_of(",-", at), end) - at - 1);
    at = end;
  }
  return host;
}

/// "2(x3),1" is 2, 2, 2, 1.
std::vector<int> tasks_per_node(const Reader& reader, const std::string& name) {
  std::vector<int> tasks;
  std::istringstream list(reader.text(name));
  for (std::string item; std::getline(list, item, ',');) {
    const std::size_t mark = item.ends_with(')') ? item.find("(x") : std::string::npos;
    const auto count = parse<int>(item.substr(0, mark));
    const auto nodes =
        mark == std::string::npos ? 1 : parse<int>(item.substr(mark + 2, item.size() - mark - 3));
    if (count < 1 || nodes < 1 || *nodes > kMostRanks - std::ssize(tasks)) {
      throw Error(concat(reader.shown(name), " is not a list such as 2(x3),1"));
    }
    tasks.insert(tasks.end(), *nodes, *count);
  }
  return tasks;
}

void read_node_share(const Reader& reader, const Names& names, Environment& found) {
  const std::string name = "SLURM_STEP_TASKS_PER_NODE";
  const std::vector<int> tasks = tasks_per_node(reader, name);
  if (tasks.empty()) return;
  std::int64_t total = 0;
  for (const int count : tasks) total += count;
  if (total != found.size) reader.contradict(name, names.size);
  const auto node =
      tasks.size() == 1 && !reader.has("SLURM_NODEID") ? 0 : reader.number("SLURM_NODEID");
  if (!node) return;
  if (*node >= std::ssize(tasks)) reader.contradict("SLURM_NODEID", name);
  found.local_size = tasks[*node];
  if (found.local_rank >= found.local_size) reader.contradict(names.local_rank, name);
}

Environment read_srun(const Reader& reader, const Names& names) {
  reader.require(names.rank, "SLURM_STEP_NODELIST");
  Environment found = read_ranks(reader, names, Launcher::Srun);
  read_node_share(reader, names, found);
  found.job = concat(reader.text("SLURM_JOB_ID"), '.', reader.text("SLURM_STEP_ID"));
  found.mpi_can_start = reader.has("PMIX_RANK");
  found.master_address = first_host(reader.text("SLURM_STEP_NODELIST"));
  // Below the range from which Linux hands out ports, and different for steps that share a node.
  found.master_port = static_cast<int>(20000 + stable_hash(found.job) % 9000);
  read_master(reader, found);
  if (found.on_one_host() && reader.has("SLURM_JOB_ID")) meet_locally(found);
  return found;
}

Environment read_mpirun(const Reader& reader, const Names& names) {
  Environment found = read_ranks(reader, names, Launcher::Mpirun);
  found.mpi_can_start = true;
  // The directory is named after mpirun's process id, which the namespace only hashes.
  found.job = reader.text("PMIX_NAMESPACE") + reader.text("PMIX_SERVER_TMPDIR");
  read_master(reader, found);
  if (found.on_one_host() && !found.job.empty()) meet_locally(found);
  return found;
}

Environment read_torchrun(const Reader& reader, const Names& names) {
  Environment found = read_ranks(reader, names, Launcher::Torchrun);
  if (found.size > 1) {
    reader.require("MASTER_ADDR", names.size);
    reader.require("MASTER_PORT", names.size);
  }
  read_master(reader, found);
  found.agent_serves_store = reader.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  found.job = reader.text("TORCHELASTIC_RUN_ID");
  if (found.on_one_host() && !found.agent_serves_store && !net::is_local(found.master_address)) {
    found.master_address = "127.0.0.1";
  }
  return found;
}

std::string choice(const std::string& what, const std::string& given, const std::string& variable,
                   const Variables& variables, const std::vector<std::string>& valid) {
  const std::string value = given == "auto" ? variables(variable).value_or(given) : given;
  if (std::ranges::find(valid, value) != valid.end()) return value;
  throw Error(concat("unknown ", what, " \"", value, '"', given == "auto" ? " in " + variable : "",
                     "; choose from ", join(valid)));
}

Seconds read_timeout(const GroupOptions& options, const Variables& variables) {
  const std::string text = variables("ALLSTEP_TIMEOUT").value_or("600");
  const double seconds =
      options.timeout ? options.timeout->count() : parse<double>(text).value_or(0);
  if (!(seconds > 0)) {
    throw Error(
        concat(options.timeout ? concat("the timeout ", seconds) : "ALLSTEP_TIMEOUT=" + text,
               " is not a positive number of seconds"));
  }
  return Seconds(std::min(seconds, 1e9));  // Keeps "inf" within what clocks can count.
}

}  // namespace

std::optional<std::string> process_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

Environment read_environment(const Variables& variables) {
  const Reader reader(variables);
  const Names torch{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
  const Names mpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                  "OMPI_COMM_WORLD_LOCAL_SIZE"};
  const Names slurm{"SLURM_PROCID",
                    reader.has("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS",
                    "SLURM_LOCALID", ""};
  const auto uses = [&](const Names& names) {
    return reader.has(names.rank) || reader.has(names.size) || reader.has(names.local_rank) ||
           reader.has(names.local_size);
  };
  // A batch script has SLURM_PROCID too, but no step.
  const bool srun = reader.has("SLURM_STEP_NODELIST");
  if (!uses(mpi) && !srun) {
    if (reader.number("SLURM_PROCID") > 0 && !uses(torch)) {
      reader.require("SLURM_STEP_NODELIST", "SLURM_PROCID");
    }
    return uses(torch) ? read_torchrun(reader, torch) : Environment{};
  }
  // allstep run starts mpirun and repeats its ranks in torchrun's words, which leaves MPI usable.
  const bool repeats_mpirun = uses(mpi) && reader.text(torch.rank) == reader.text(mpi.rank) &&
                              reader.text(torch.size) == reader.text(mpi.size) &&
                              reader.text("TORCHELASTIC_USE_AGENT_STORE") != "True";
  if (uses(torch) && reader.has("TORCHELASTIC_RUN_ID") && !repeats_mpirun) {
    return read_torchrun(reader, torch);
  }

  const Names& outer = uses(mpi) ? mpi : slurm;
  Environment found = uses(mpi) ? read_mpirun(reader, mpi) : read_srun(reader, slurm);
  const auto size = reader.number(torch.size, 1);
  // Each task has started several workers of its own.
  if (size > found.size && reader.has(torch.rank)) return read_torchrun(reader, torch);
  if (size && size != found.size) reader.contradict(torch.size, outer.size);
  if (reader.number(torch.rank).value_or(found.rank) != found.rank) {
    reader.contradict(torch.rank, outer.rank);
  }
  return found;
}

Request read_request(const GroupOptions& options, const Variables& variables) {
  Request request{
      choice("backend", options.backend, "ALLSTEP_BACKEND", variables,
             {"auto", "shm", "nccl", "mpi"}),
      choice("device", options.device, "ALLSTEP_DEVICE", variables, {"auto", "cpu", "cuda"}),
      read_timeout(options, variables)};
  if (request.backend == "auto") return request;
  const std::string device = request.backend == "nccl" ? "cuda" : "cpu";
  if (request.device != "auto" && request.device != device) {
    throw Error(concat("the backend ", request.backend, " works on the device ", device, ", not ",
                       request.device, "; leave one of the two at \"auto\""));
  }
  request.device = device;
  return request;
}

}  // namespace allstep::detail
