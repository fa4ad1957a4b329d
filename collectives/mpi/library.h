#pragma once

#include <mpi.h>

#include <list>
#include <mutex>

#include "collectives/communicator.h"

namespace allstep::detail::mpi {

/// An MPI call failed. The text says which, and why.
class CallError : public Error {
 public:
  using Error::Error;
};

/// The process's MPI, which can be started only once, and called by one thread at a time.
class Library {
 public:
  using Closers = std::list<std::function<void()>>;

  /// Collective the first time. Starts MPI unless the program has, and then ends it at exit.
  void start(Seconds timeout);

  /// Runs MPI calls that do not block, and throws a CallError unless they return MPI_SUCCESS.
  template <typename Calls>
  void call(const char* action, int peer, const Calls& calls) {
    const std::lock_guard lock(mutex_);
    if (const int code = calls(); code != MPI_SUCCESS) refuse(code, action, peer);
  }

  /// Keeps memory for good that MPI may still use, since a send cannot be taken back.
  void keep(std::shared_ptr<void> memory);

  /// MPI_Finalize waits for all ranks without a deadline, so it is left out once one is lost.
  void never_finalize() { may_finalize_ = false; }

  /// Until remove(), `close` is run if the process exits, so that peers learn of it.
  Closers::iterator add(std::function<void()> close);
  void remove(Closers::iterator closer);

 private:
  [[noreturn]] static void refuse(int code, const char* action, int peer);
  void end(int exit_status);

  std::mutex mutex_;
  bool started_ = false;
  bool started_here_ = false;
  pid_t process_ = 0;
  std::atomic<bool> may_finalize_ = true;
  std::vector<std::shared_ptr<void>> kept_;
  std::mutex closers_mutex_;
  Closers closers_;
};

/// A private MPI communicator that returns its errors, with the messages in flight on it.
class Channel {
 public:
  /// Collective. A copy of MPI_COMM_WORLD.
  Channel(Library& library, Seconds timeout);
  /// Collective. A copy of `parent`.
  Channel(const Channel& parent, Seconds timeout);
  /// Collective among those `ranks` of `parent`.
  Channel(const Channel& parent, const std::vector<int>& ranks, Seconds timeout);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  const Members& members() const { return members_; }
  int rank() const { return members_.rank(); }
  int size() const { return members_.size(); }
  int largest_tag() const { return largest_tag_; }

  void send(int peer, int tag, const void* data, std::size_t bytes);
  void receive(int peer, int tag, void* data, std::size_t bytes);
  /// The size of the next message from `peer`, or -1 if none has come.
  int probe(int peer, int tag);

  /// Lets MPI make progress. Returns a peer whose message is still in flight, or -1.
  int pending_peer();

  /// Gives up the messages in flight, which may go on using `memory`.
  void abandon(std::shared_ptr<void> memory) noexcept;

 private:
  struct Request {
    MPI_Request handle = MPI_REQUEST_NULL;
    int peer = 0;
    bool receives = false;
  };

  void copy(MPI_Comm original, Seconds timeout);
  void return_errors();

  Library& library_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  Members members_{0, 1};
  int largest_tag_ = 0;
  std::vector<Request> requests_;
  bool abandoned_ = false;
};

}  // namespace allstep::detail::mpi
