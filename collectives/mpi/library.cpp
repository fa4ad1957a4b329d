#include "collectives/mpi/library.h"

#include <unistd.h>

#include <algorithm>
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
/// Not that of the store's messages, which travel on the same communicator.
constexpr int kSubsetTag = 1;

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

/// For calls that can neither time out nor be interrupted, whose deadline has to end the process.
int call_or_exit(const char* name, Seconds timeout, const std::function<int()>& call) {
  std::promise<void> done;
  const std::jthread watchdog([name, timeout, future = done.get_future()] {
    const auto report = [&](Seconds waited) {
      return concat("a rank on ", host_name(), " has waited ", static_cast<int>(waited.count()),
                    " s in ", name, ": ", kSomeRankIsMissing);
    };
    Deadline(timeout).await(
        [&] { return future.wait_for(Seconds(0.1)) == std::future_status::ready; },
        [&](Seconds waited) { warn(report(waited)); },
        [&](Seconds waited) {
          std::fputs(concat("allstep: timeout: ", report(waited), '\n').c_str(), stderr);
          std::_Exit(1);
        });
  });
  const int result = call();
  done.set_value();
  return result;
}

int initialize_within(Seconds timeout) {
  int level = MPI_THREAD_SINGLE;
  call_or_exit("MPI_Init", timeout,
               [&] { return MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level); });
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
  throw messages::TransportError(concat(
      "MPI cannot ", action, peer < 0 ? "" : concat(" rank ", peer), " (", text.data(), ')'));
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
  library_.call("describe MPI_COMM_WORLD", -1, [&] {
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    members_ = Members(rank, size);
    int* bound = nullptr;
    int found = 0;
    const int code =
        MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&bound), &found);
    largest_tag_ = found != 0 ? *bound : INT16_MAX;
    return code;
  });
  copy(MPI_COMM_WORLD, timeout);
}

Channel::Channel(const Channel& parent, Seconds timeout)
    : library_(parent.library_), members_(parent.members_), largest_tag_(parent.largest_tag_) {
  copy(parent.communicator_, timeout);
}

Channel::Channel(const Channel& parent, const std::vector<int>& ranks, Seconds timeout)
    : library_(parent.library_),
      members_(static_cast<int>(std::ranges::find(ranks, parent.rank()) - ranks.begin()),
               parent.members_.ids_of(ranks)),
      largest_tag_(parent.largest_tag_) {
  // Unlike MPI_Comm_split this needs none of the other ranks, which may be gone.
  library_.call("form a sub-group", -1, [&] {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    MPI_Comm_group(parent.communicator_, &all);
    MPI_Group_incl(all, size(), ranks.data(), &some);
    const int code = call_or_exit("MPI_Comm_create_group", timeout, [&] {
      return MPI_Comm_create_group(parent.communicator_, some, kSubsetTag, &communicator_);
    });
    MPI_Group_free(&some);
    MPI_Group_free(&all);
    return code;
  });
  return_errors();
}

void Channel::copy(MPI_Comm original, Seconds timeout) {
  constexpr const char* kAction = "copy a communicator";
  const auto made = std::make_shared<MPI_Comm>();
  MPI_Request request = MPI_REQUEST_NULL;
  library_.call(kAction, -1, [&] { return MPI_Comm_idup(original, made.get(), &request); });
  const auto report = [&](Seconds waited) {
    return concat("rank ", members_.id(), " has waited ", static_cast<int>(waited.count()),
                  " s to form a group over MPI: ", kSomeRankIsMissing);
  };
  Deadline(timeout).await(
      [&] {
        int done = 0;
        library_.call(kAction, -1, [&] { return MPI_Test(&request, &done, MPI_STATUS_IGNORE); });
        return done != 0;
      },
      [&](Seconds waited) { warn(report(waited)); },
      [&](Seconds waited) {
        library_.keep(made);
        library_.never_finalize();
        throw Error("timeout: " + report(waited));
      });
  communicator_ = *made;
  return_errors();
}

void Channel::return_errors() {
  library_.call("set an error handler", -1,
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

void Channel::send(int peer, std::uint64_t tag, std::span<const std::byte> data) {
  Request& request = requests_.emplace_back(Request{.peer = peer});
  library_.call("send to", members_.id_of(peer), [&] {
    return MPI_Isend(data.data(), static_cast<int>(data.size()), MPI_BYTE, peer,
                     static_cast<int>(tag % largest_tag_), communicator_, &request.handle);
  });
}

void Channel::receive(int peer, std::uint64_t tag, std::span<std::byte> data, std::size_t* length) {
  Request& request =
      requests_.emplace_back(Request{.peer = peer, .receives = true, .length = length});
  library_.call("receive from", members_.id_of(peer), [&] {
    return MPI_Irecv(data.data(), static_cast<int>(data.size()), MPI_BYTE, peer,
                     static_cast<int>(tag % largest_tag_), communicator_, &request.handle);
  });
}

int Channel::probe(int peer, int tag) {
  int bytes = -1;
  library_.call("receive from", members_.id_of(peer), [&] {
    int found = 0;
    MPI_Status status;
    const int code = MPI_Iprobe(peer, tag, communicator_, &found, &status);
    return code == MPI_SUCCESS && found != 0 ? MPI_Get_count(&status, MPI_BYTE, &bytes) : code;
  });
  return bytes;
}

bool Channel::has_finished(std::uint64_t count) {
  for (; finished_ < count; ++finished_, requests_.pop_front()) {
    Request& request = requests_.front();
    int done = 0;
    int bytes = 0;
    library_.call(request.receives ? "receive from" : "send to", members_.id_of(request.peer), [&] {
      MPI_Status status;
      const int code = MPI_Test(&request.handle, &done, &status);
      const bool counts = code == MPI_SUCCESS && done != 0 && request.length != nullptr;
      return counts ? MPI_Get_count(&status, MPI_BYTE, &bytes) : code;
    });
    if (done == 0) return false;
    if (request.length != nullptr) *request.length = bytes;
  }
  return true;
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
