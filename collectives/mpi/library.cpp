#include "collectives/mpi/library.h"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <future>

#include "collectives/diagnosis.h"
#include "collectives/store_gather.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail::mpi {
namespace {

constexpr const char* kSomeRankIsMissing = "some rank has not got that far";

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

/// MPI_Init can neither time out nor be interrupted, so its deadline has to end the process.
int initialize_within(Seconds timeout) {
  std::promise<void> done;
  const std::jthread watchdog([timeout, future = done.get_future()] {
    const auto waited = [](Seconds time) {
      return concat("a rank on ", host_name(), " has waited ", time.count(),
                    " s in MPI_Init: ", kSomeRankIsMissing);
    };
    const Seconds patience = std::min(Seconds(30), timeout / 2);
    if (future.wait_for(patience) == std::future_status::ready) return;
    warn(waited(patience));
    if (future.wait_for(timeout - patience) == std::future_status::ready) return;
    std::fputs(concat("allstep: timeout: ", waited(timeout), '\n').c_str(), stderr);
    std::_Exit(1);
  });
  int level = MPI_THREAD_SINGLE;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  done.set_value();
  return level;
}

/// The others may rightly go on alone for hours, so this wait gets a warning but no deadline.
void finalize() {
  std::promise<void> done;
  const std::jthread watchdog([future = done.get_future()] {
    if (future.wait_for(Seconds(30)) == std::future_status::ready) return;
    warn(concat("a rank on ", host_name(),
                " has ended, and has waited 30 s in MPI_Finalize for the others to end too"));
  });
  MPI_Finalize();
  done.set_value();
}

}  // namespace

void Library::start(Seconds timeout) {
  const std::lock_guard lock(mutex_);
  if (is_finalized()) throw Error("MPI has been finalized, and cannot start again in one process");
  if (started_) return;
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized != 0) {
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    if (level < MPI_THREAD_MULTIPLE) {
      throw Error(
          "allstep calls MPI from a thread of its own, so a program that starts MPI itself must "
          "ask MPI_Init_thread for MPI_THREAD_MULTIPLE");
    }
  } else if (initialize_within(timeout) < MPI_THREAD_SERIALIZED) {
    throw Error("this MPI library lacks MPI_THREAD_SERIALIZED; use one built with thread support");
  }
  started_ = true;
  started_here_ = initialized == 0;
  process_ = ::getpid();
  ::on_exit([](int status, void* self) { static_cast<Library*>(self)->end(status); }, this);
}

void Library::end(int exit_status) {
  if (::getpid() != process_) return;  // A forked child is no rank.
  {
    const std::lock_guard lock(closers_mutex_);
    for (const auto& close : closers_) close();
  }
  // After a failure the exit must not wait for anybody: it is what makes mpirun end the job.
  const std::lock_guard lock(mutex_);
  if (started_here_ && exit_status == 0 && may_finalize_ && !is_finalized()) finalize();
}

void Library::refuse(int code, const char* action, int peer) {
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw CallError(concat("MPI cannot ", action, peer < 0 ? "" : concat(" rank ", peer), " (",
                         text.data(), ')'));
}

void Library::keep(std::shared_ptr<void> memory) {
  const std::lock_guard lock(mutex_);
  kept_.push_back(std::move(memory));
}

Library::Closers::iterator Library::add(std::function<void()> close) {
  const std::lock_guard lock(closers_mutex_);
  return closers_.insert(closers_.end(), std::move(close));
}

void Library::remove(Closers::iterator closer) {
  const std::lock_guard lock(closers_mutex_);
  closers_.erase(closer);
}

Channel::Channel(Library& library, Seconds timeout) : library_(library) {
  const auto copy = std::make_shared<MPI_Comm>();
  MPI_Request request = MPI_REQUEST_NULL;
  constexpr const char* kAction = "copy MPI_COMM_WORLD";
  library_.call(kAction, -1, [&] {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    int* bound = nullptr;
    int found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&bound), &found);
    largest_tag_ = found != 0 ? *bound : INT16_MAX;
    return MPI_Comm_idup(MPI_COMM_WORLD, copy.get(), &request);
  });
  bool warned = false;
  for (const Stopwatch stopwatch;; stopwatch.pause(Seconds(1e-3))) {
    int done = 0;
    library_.call(kAction, -1, [&] { return MPI_Test(&request, &done, MPI_STATUS_IGNORE); });
    if (done != 0) break;
    const auto waited = [&] {
      return concat("rank ", rank_, " has waited ", static_cast<int>(stopwatch.waited().count()),
                    " s to form a group over MPI: ", kSomeRankIsMissing);
    };
    if (stopwatch.waited() > timeout) {
      library_.keep(copy);
      library_.never_finalize();
      throw Error("timeout: " + waited());
    }
    if (stopwatch.waited() > std::min(Seconds(30), timeout / 2) && !std::exchange(warned, true)) {
      warn(waited());
    }
  }
  communicator_ = *copy;
  library_.call(kAction, -1,
                [&] { return MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN); });
}

Channel::~Channel() {  // NOLINT(bugprone-exception-escape): the call reports success.
  // A communicator that took this one's place would receive its abandoned messages.
  if (abandoned_) return;
  library_.call("", -1, [&] {
    if (!is_finalized()) MPI_Comm_free(&communicator_);
    return MPI_SUCCESS;
  });
}

void Channel::send(int peer, int tag, const void* data, std::size_t bytes) {
  Request& request = requests_.emplace_back(Request{.peer = peer});
  library_.call("send to", peer, [&] {
    return MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, communicator_,
                     &request.handle);
  });
}

void Channel::receive(int peer, int tag, void* data, std::size_t bytes) {
  Request& request = requests_.emplace_back(Request{.peer = peer, .receives = true});
  library_.call("receive from", peer, [&] {
    return MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, communicator_,
                     &request.handle);
  });
}

int Channel::probe(int peer, int tag) {
  int bytes = -1;
  library_.call("receive from", peer, [&] {
    int found = 0;
    MPI_Status status;
    const int code = MPI_Iprobe(peer, tag, communicator_, &found, &status);
    return code == MPI_SUCCESS && found != 0 ? MPI_Get_count(&status, MPI_BYTE, &bytes) : code;
  });
  return bytes;
}

int Channel::pending_peer() {
  for (; !requests_.empty(); requests_.pop_back()) {
    Request& request = requests_.back();
    int done = 0;
    library_.call(request.receives ? "receive from" : "send to", request.peer,
                  [&] { return MPI_Test(&request.handle, &done, MPI_STATUS_IGNORE); });
    if (done == 0) return request.peer;
  }
  return -1;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the call reports success.
void Channel::abandon(std::shared_ptr<void> memory) noexcept {
  abandoned_ = true;
  if (requests_.empty()) return;
  library_.keep(std::move(memory));
  library_.call("", -1, [&] {
    for (Request& request : requests_) {
      if (request.handle == MPI_REQUEST_NULL || is_finalized()) continue;
      if (request.receives) MPI_Cancel(&request.handle);
      MPI_Request_free(&request.handle);
    }
    return MPI_SUCCESS;
  });
  requests_.clear();
}

}  // namespace allstep::detail::mpi
