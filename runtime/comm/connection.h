#pragma once

#include <allstep/group_options.h>
#include <c10/core/Device.h>

#include <memory>
#include <string>
#include <vector>

#include "collectives/communicator.h"
#include "common/host.h"
#include "runtime/comm/membership.h"

namespace allstep::detail {

/// How tensor work is ordered against collectives: not at all on CPUs, by streams on GPUs.
class StreamSync {
 public:
  virtual ~StreamSync() = default;

  /// Whether tensor operations only queue work, so that the host must not touch their memory.
  virtual bool asynchronous() const { return false; }

  /// The stream on which the calling thread's tensor operations are queued.
  virtual Stream current_stream() const { return nullptr; }

  /// Whether that stream is being captured into a graph, so that its work is recorded, not run.
  virtual bool capturing() const { return false; }

  /// Whether a captured graph may exist, which would go on using the addresses that it has seen.
  /// Finding out can take milliseconds.
  virtual bool has_graphs() const { return false; }

  /// Makes the calling thread's later tensor operations see the result of `work`.
  virtual void join(Work& work) const { work.wait(); }
};

struct Connection;

/// What is left of a job's start-up: its store, and where each process is. All groups that descend
/// from one from_environment() share it.
class Connector {
 public:
  virtual ~Connector() = default;

  /// Collective among the processes with `ids` alone, which become ranks 0, 1, ... They give the
  /// same `prefix` for their keys in the store, and none of them has used it before.
  virtual Connection connect(const std::string& prefix, const std::vector<int>& ids) = 0;
};

/// What a Group is made of. Members are destroyed last to first.
struct Connection {
  std::shared_ptr<Connector> connector;
  std::shared_ptr<Membership> membership;  ///< Only in the whole group of a job with --min-ranks.
  std::shared_ptr<Communicator> host;      ///< For values in host memory.
  std::shared_ptr<Communicator> tensors;   ///< For memory on `device`; on CPUs the same as `host`.
  std::shared_ptr<const StreamSync> stream_sync = std::make_shared<StreamSync>();
  c10::Device device = c10::kCPU;
  int local_rank = 0;
  int local_size = 1;
  std::string name;    ///< The group's place in the store. Empty for the whole job.
  int generation = 0;  ///< How many connections the group has had before this one.
  int splits_made = 0;
};

/// Collective. Finds the other ranks from the launcher's variables, and picks device and backend.
Connection connect(const GroupOptions& options,
                   const VariableLookup& launcher_variables = environment_variable);

}  // namespace allstep::detail
