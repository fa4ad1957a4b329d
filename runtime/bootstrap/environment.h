#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/host.h"

namespace allstep::detail {

/// Mpirun is Open MPI's. OtherMpirun is MPICH's, Intel's, MVAPICH's or the like.
enum class Launcher : std::uint8_t { None, Torchrun, Mpirun, OtherMpirun, Srun };

/// What the launcher has told this process. `allstep run` speaks as torchrun does.
struct Environment {
  bool on_one_host() const { return local_size == size; }

  Launcher launcher = Launcher::None;
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank;
  std::optional<int> local_size;
  std::string master_address;  ///< Of the store. May be empty under mpirun.
  int master_port = 0;
  bool launcher_serves_store = false;  ///< Otherwise rank 0 does.
  bool mpi_can_start = false;          ///< Whether MPI_Init would find these same ranks.
  std::string job;                     ///< Keeps this job's keys apart in a shared store.
  std::string secret;                  ///< What the ranks prove at allstep's ports. May be empty.
  std::string member_socket;           ///< The launcher's, in a job with --min-ranks.
  bool joins_later = false;            ///< It was started for a job that is already running.
  int idle_tasks = 0;  ///< Those beside the interactive shell of srun --pty that started it.
};

/// Throws if the variables are half set or contradict each other.
Environment read_environment(const VariableLookup& variables);

}  // namespace allstep::detail
