#include "runtime/bootstrap/environment.h"

#include <allstep/error.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <vector>

#include "common/address.h"
#include "common/file.h"
#include "common/text.h"
#include "common/worker_variables.h"

namespace allstep::detail {
namespace {

constexpr int kMostRanks = 1 << 20;
constexpr int kHighestPort = 65535;

/// Reads variables, and says which one is at fault.
class Reader {
 public:
  explicit Reader(const VariableLookup& variables) : variables_(variables) {}

  bool has(const std::string& name) const { return variables_(name).has_value(); }
  std::string text(const std::string& name) const { return variables_(name).value_or(""); }
  std::string shown(const std::string& name) const { return concat(name, '=', text(name)); }

  std::optional<int> number(const std::string& name, int least = 0, int most = kMostRanks) const {
    if (!has(name)) return std::nullopt;
    const auto value = to_number<int>(text(name));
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
  const VariableLookup& variables_;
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

/// A host's name would make rank 0 listen on the network, which ranks on one host do not need.
void keep_off_the_network(Environment& found) {
  if (found.on_one_host() && !found.launcher_serves_store && !net::is_local(found.master_address)) {
    found.master_address = "127.0.0.1";
  }
}

/// Whether `allstep run` serves a store. An agent of torchrun that it has started comes first.
bool read_launchers_store(const Reader& reader, Environment& found) {
  if (!reader.has(kStoreVariable) || reader.text("TORCHELASTIC_USE_AGENT_STORE") == "True")
    return false;
  net::Endpoint store;
  try {
    store = net::parse_endpoint(reader.text(kStoreVariable));
  } catch (const Error& error) {
    throw Error(concat(kStoreVariable, ": ", error.what()));
  }
  if (!store.port && !store.host.starts_with('@'))
    throw Error(concat(reader.shown(kStoreVariable), " has no port"));
  found.master_address = store.host;
  found.master_port = store.port.value_or(0);
  found.launcher_serves_store = true;
  found.secret = reader.text(kJobSecretVariable);
  // A worker may start a job of its own, which inherits the variable.
  found.job = concat(reader.text("MASTER_PORT"), '/', found.size);
  return true;
}

/// The process that has set `variable` for this one and its siblings: the nearest ancestor that
/// was not itself started with it.
int process_that_set(const std::string& variable) {
  int process = ::getppid();
  while (process > 1) {
    std::ifstream variables(concat("/proc/", process, "/environ"));
    bool inherited = false;
    for (std::string entry; !inherited && std::getline(variables, entry, '\0');) {
      inherited = entry.starts_with(variable + '=');
    }
    std::ifstream status(concat("/proc/", process, "/status"));
    std::string word;
    while (status >> word && word != "PPid:") {
    }
    if (!inherited || !(status >> process)) break;
  }
  return process;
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
    const auto count = to_number<int>(item.substr(0, mark));
    const auto nodes = mark == std::string::npos
                           ? 1
                           : to_number<int>(item.substr(mark + 2, item.size() - mark - 3));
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

/// Whether the command was typed into the shell of `srun --pty`, so that no other task runs it. An
/// srun in that shell passes SLURM_PTY_PORT on, but its task is this process, or runs a script.
bool is_typed_into_srun_shell(const Reader& reader) {
  if (!reader.has("SLURM_PTY_PORT") || reader.text("SLURM_PROCID") != "0") return false;
  const auto task = to_number<int>(reader.text("SLURM_TASK_PID"));
  if (!task) return true;
  if (*task == ::getpid()) return false;
  const auto command = try_read_file(concat("/proc/", *task, "/cmdline"));
  if (!command) return ::isatty(STDIN_FILENO) != 0;  // A container hides the task.
  const Words words = split(*command, std::string_view("\0", 1));
  for (std::size_t index = 1; index < words.size(); ++index) {
    const bool names_profile = words[index - 1] == "--rcfile" || words[index - 1] == "--init-file";
    if (!words[index].starts_with('-') && !names_profile) return false;
  }
  return true;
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

/// Our MPI plugin cannot join these, so the ranks meet as they do under srun.
Environment read_other_mpirun(const Reader& reader, const Names& names) {
  Environment found = read_ranks(reader, names, Launcher::OtherMpirun);
  read_master(reader, found);
  if (found.size == 1 || (!found.master_address.empty() && found.master_port != 0)) {
    keep_off_the_network(found);
    return found;
  }
  if (!found.on_one_host()) {
    throw Error(
        concat(reader.shown(names.rank), " and ", reader.shown(names.size),
               " make this process one of several ranks, which may be on several hosts and have no "
               "address at which to meet; give them all MASTER_ADDR (rank 0's host) and "
               "MASTER_PORT, or start them with allstep run or Open MPI's mpirun"));
  }
  found.job = concat("launcher ", process_that_set(names.local_size));
  meet_locally(found);
  return found;
}

/// Some launchers tell a rank too little to go on. Their rank 0 looks like a lone process.
void refuse_unknown_launchers(const Reader& reader) {
  if (reader.number("SLURM_PROCID") > 0) reader.require("SLURM_STEP_NODELIST", "SLURM_PROCID");
  for (const char* rank : {"PMIX_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "FLUX_TASK_RANK"}) {
    if (to_number<int>(reader.text(rank)).value_or(0) <= 0) continue;
    throw Error(concat(reader.shown(rank),
                       " makes this process one of several ranks, but its launcher does not say of "
                       "how many; set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each, or "
                       "RANK=0 and WORLD_SIZE=1 to run each alone"));
  }
}

Environment read_torchrun(const Reader& reader, const Names& names) {
  Environment found = read_ranks(reader, names, Launcher::Torchrun);
  if (read_launchers_store(reader, found)) return found;
  if (found.size > 1) {
    reader.require("MASTER_ADDR", names.size);
    reader.require("MASTER_PORT", names.size);
  }
  read_master(reader, found);
  found.launcher_serves_store = reader.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  found.job = reader.text("TORCHELASTIC_RUN_ID");
  keep_off_the_network(found);
  return found;
}

Environment read_place(const Reader& reader) {
  const Names torch{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
  const Names mpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                  "OMPI_COMM_WORLD_LOCAL_SIZE"};
  const Names slurm{"SLURM_PROCID",
                    reader.has("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS",
                    "SLURM_LOCALID", ""};
  const Names hydra{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
  const Names mvapich{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
                      "MV2_COMM_WORLD_LOCAL_SIZE"};
  const auto uses = [&](const Names& names) {
    return reader.has(names.rank) || reader.has(names.size) || reader.has(names.local_rank) ||
           reader.has(names.local_size);
  };
  // A batch script has SLURM_PROCID too, but no step.
  // Hydra, the mpirun of MPICH and Intel, starts its own daemons through srun.
  const bool srun =
      reader.has("SLURM_STEP_NODELIST") && !reader.has(hydra.local_size) && !uses(mvapich);
  const bool by_hand = srun && is_typed_into_srun_shell(reader);
  if (!uses(mpi) && (!srun || by_hand)) {
    if (uses(torch)) return read_torchrun(reader, torch);
    if (by_hand) return {.idle_tasks = reader.number(slurm.size, 1).value_or(1) - 1};
    if (uses(mvapich)) return read_other_mpirun(reader, mvapich);
    if (uses(hydra)) return read_other_mpirun(reader, hydra);
    refuse_unknown_launchers(reader);
    return {};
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
  if (repeats_mpirun) read_launchers_store(reader, found);
  return found;
}

}  // namespace

Environment read_environment(const VariableLookup& variables) {
  Environment found = read_place(Reader(variables));
  // The ranks of a job that workers have started may descend from different launchers.
  if (has_own_stamp(variables)) found.secret = variables(kJobSecretVariable).value_or("");
  if (found.secret.empty()) found.secret = variables("ALLSTEP_SECRET").value_or("");
  const auto member = variables(kMemberVariable);
  // A job that a worker has started inherits the variable.
  if (!member || !found.launcher_serves_store || !launcher_store(variables)) return found;
  const std::size_t mark = member->find('@');
  if (mark == std::string::npos)
    throw Error(concat(kMemberVariable, '=', *member, " names no socket; allstep run sets it"));
  found.member_socket = member->substr(mark);
  found.joins_later = member->starts_with("joiner");
  return found;
}

}  // namespace allstep::detail
