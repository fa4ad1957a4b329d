#pragma once

#include <string>
#include <vector>

#include "collectives/store.h"
#include "runtime/bootstrap/cores.h"

namespace allstep::detail {

/// Where a rank is, and what it asks for.
struct RosterEntry {
  std::string host_name;
  std::string host;     ///< host_identity()
  std::string machine;  ///< machine_identity()
  std::string backend;
  std::string device;
  std::string problem;  ///< Why it cannot go on, if so.
  int id = 0;
};

/// Every rank's entry, the same on all ranks, so that they all decide and fail alike.
class Roster {
 public:
  /// Collective. Throws unless all can go on and agree on backend and device.
  Roster(Store& store, int rank, int size, const std::string& backend, const std::string& device,
         const std::string& problem);

  /// That of the processes with `ids`, among which this one must be.
  Roster subset(const std::vector<int>& ids) const;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  bool on_one_host() const { return local_size() == std::ssize(members_); }
  int local_rank() const;
  int local_size() const;

  /// For mpirun: "a:2,b:2".
  std::string host_slots() const;

  /// Collective. This rank's part of `cores`, which other ranks on its machine may want too.
  CoreShare share(Store& store, const Cpus& cores) const;

 private:
  void require_agreement(std::string RosterEntry::* choice, const std::string& what) const;

  int rank_;
  std::vector<RosterEntry> members_;
};

}  // namespace allstep::detail
