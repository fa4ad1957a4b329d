#pragma once

#include "collectives/messages/communicator.h"
#include "collectives/store.h"

namespace allstep::detail {

/// A hold on MPI_COMM_WORLD or a part of it, and a store for those ranks.
class MpiWorld : public Store {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Collective among the ranks of this world that it names, in this order.
  virtual std::unique_ptr<MpiWorld> subset(const std::vector<int>& ranks) = 0;

  /// Collective. The communicator may outlive this object.
  virtual std::unique_ptr<Communicator> connect(const messages::Options& options) = 0;
};

/// What liballstep_mpi.so offers.
class MpiPlugin {
 public:
  /// The library's description of itself. It does not start MPI.
  virtual std::string version() const = 0;

  /// Collective. Starts MPI unless the process has done so, and then ends it when the process
  /// exits.
  virtual std::unique_ptr<MpiWorld> join(Seconds timeout) = 0;

 protected:
  ~MpiPlugin() = default;
};

}  // namespace allstep::detail

extern "C" allstep::detail::MpiPlugin* allstep_mpi_plugin();
