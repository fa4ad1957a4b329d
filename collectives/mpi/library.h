#pragma once

#include <mpi.h>

#include <deque>
#include <list>
#include <mutex>

#include "collectives/messages/transport.h"

namespace allstep::detail::mpi {

/// The process's MPI, which can be started only once, and called by one thread at a time.
class Library {
 public:
  using Closers = std::list<std::function<void()>>;

  /// Collective the first time. Starts MPI unless the program has, and then ends it at exit.
  void start(Seconds timeout);

  /// Runs MPI calls that do not block, and throws a TransportError unless they return MPI_SUCCESS.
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
class Channel final : public messages::Transport {
 public:
  /// Collective. A copy of MPI_COMM_WORLD.
  Channel(Library& library, Seconds timeout);
  /// Collective. A copy of `parent`.
  Channel(const Channel& parent, Seconds timeout);
  /// Collective among those `ranks` of `parent`.
  Channel(const Channel& parent, const std::vector<int>& ranks, Seconds timeout);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() override;

  const Members& members() const override { return members_; }
  int rank() const { return members_.rank(); }
  int size() const { return members_.size(); }

  void send(int peer, std::uint64_t tag, std::span<const std::byte> data) override;
  void receive(int peer, std::uint64_t tag, std::span<std::byte> data,
               std::size_t* length) override;
  std::uint64_t posted() const override { return finished_ + requests_.size(); }
  bool has_finished(std::uint64_t count) override;
  void abandon(std::shared_ptr<void> memory) noexcept override;

  /// The size of the next message from `peer`, or -1 if none has come.
  int probe(int peer, int tag);
  /// Lets MPI make progress. Returns a peer whose message is still in flight, or -1.
  int pending_peer() { return has_finished(posted()) ? -1 : requests_.front().peer; }

 private:
  struct Request {
    MPI_Request handle = MPI_REQUEST_NULL;
    int peer = 0;
    bool receives = false;
    std::size_t* length = nullptr;
  };

  void copy(MPI_Comm original, Seconds timeout);
  void return_errors();

  Library& library_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  Members members_{0, 1};
  int largest_tag_ = 0;
  std::deque<Request> requests_;
  std::uint64_t finished_ = 0;
  bool abandoned_ = false;
};

}  // namespace allstep::detail::mpi
