#pragma once

#include <allstep/group_options.h>

#include <functional>
#include <optional>
#include <string>

#include "collectives/communicator.h"

namespace allstep::detail {

/// Looks a variable up. An empty one counts as unset.
using Variables = std::function<std::optional<std::string>(const std::string&)>;

std::optional<std::string> process_variable(const std::string& name);

enum class Launcher : std::uint8_t { None, Torchrun, Mpirun, Srun };

/// What the launcher has told this process. `allstep run` speaks as torchrun does.
struct Environment {
  bool on_one_host() const { return local_size == size; }

  Launcher launcher = Launcher::None;
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank;
  std::optional<int> local_size;
  std::string master_address;  ///< May be empty under mpirun.
  int master_port = 0;
  bool agent_serves_store = false;
  bool mpi_can_start = false;  ///< Whether MPI_Init would find these same ranks.
  std::string job;             ///< Keeps this job's keys apart in a shared store.
};

/// Throws if the variables are half set or contradict each other.
Environment read_environment(const Variables& variables);

/// GroupOptions with the ALLSTEP_ variables applied. The device follows from a named backend.
struct Request {
  std::string backend;
  std::string device;
  Seconds timeout;
};

Request read_request(const GroupOptions& options, const Variables& variables);

}  // namespace allstep::detail
