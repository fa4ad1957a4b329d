#pragma once

#include <vector>

#include "collectives/communicator.h"
#include "collectives/store.h"
#include "common/deadline.h"
#include "common/file_descriptor.h"

namespace allstep::detail::shm {

/// Unix sockets between rank 0 and each other rank, over which memory files are handed out. Both
/// ends refuse a process of another user.
class Sockets {
 public:
  /// Collective.
  Sockets(Store& store, const Communicator& owner);

  /// Collective. Gives every rank the file that rank 0 passes, or none if rank 0 has none.
  FileDescriptor share(FileDescriptor file);

  /// Collective. A barrier for the time before there is shared memory.
  void meet();

 private:
  void accept_peers(Store& store);
  void connect_to_first(Store& store);
  void send(int peer, const FileDescriptor& file = {});
  FileDescriptor receive(int peer);
  void await_input(const FileDescriptor& socket, Deadline& deadline,
                   const std::vector<int>& late) const;
  PeerError died(int peer) const;

  Members members_;
  int rank_;
  const Communicator& owner_;
  std::vector<FileDescriptor> peers_;
};

}  // namespace allstep::detail::shm
