#include "collectives/shm/communicator.h"

#include <algorithm>

#include "collectives/shm/queue.h"
#include "common/text.h"

namespace allstep::detail {
namespace shm {
namespace {

/// A group of one, in which every collective leaves its buffer as it is.
class Alone : public Communicator {
 public:
  Alone(Members members, Seconds timeout) : Communicator(std::move(members), timeout) {
    Completions().end(*ended_, nullptr);
  }

  std::string_view backend() const override { return "shm"; }
  void extend_timeout(Seconds /*extra*/) override {}
  void throw_if_failed() override { members().check_alarm(); }

  Allocation allocate(std::size_t bytes, const Call& call) override {
    Allocation allocation = Communicator::allocate(bytes, call);
    allocation.peers = {allocation.data};
    return allocation;
  }

 private:
  struct Ended : Work {
    void wait() override {}
    void hasten() override {}
  };

  WorkPtr start(Collective /*collective*/) override { return ended_; }

  WorkPtr ended_ = std::make_shared<Ended>();
};

class SharedMemory : public Communicator {
 public:
  SharedMemory(Store& store, int rank, int size, const ShmOptions& options)
      : Communicator(store.members(rank, size), options.timeout),
        sockets_(store, *this),
        rounds_(sockets_, *this, options.staging_bytes),
        queue_(*this, rounds_, options.spare_core) {}

  std::string_view backend() const override { return "shm"; }

  void extend_timeout(Seconds extra) override {
    rounds_.extend_deadline(extra);
    deadline_extended_ = true;
  }

  void throw_if_failed() override {
    members().check_alarm();
    queue_.throw_if_failed();
  }

  void drain() override { queue_.drain(); }

  Allocation allocate(std::size_t bytes, const Call& call) override {
    const Call labelled = call.as(concat("allocate ", bytes, " bytes"));
    barrier(labelled)->wait();

    // A rank that is short of memory keeps in step with the others, so that all can throw.
    std::exception_ptr failure;
    const auto attempt = [&](const auto& action) {
      try {
        action();
      } catch (const Error&) {
        failure = std::current_exception();
      }
    };
    FileDescriptor file;
    if (rank() == 0) attempt([&] { file = Segment::create_file(bytes, size()); });
    file = sockets_.share(std::move(file));
    std::shared_ptr<Segment> segment;
    if (file) attempt([&] { segment = std::make_shared<Segment>(file, bytes, rank(), size()); });

    std::int32_t failed = failure ? rank() : size();
    all_reduce({&failed, 1, DataType::Int32}, ReduceOp::Min, labelled)->wait();
    if (failure) std::rethrow_exception(failure);
    if (failed < size()) {
      const int id = members().id_of(failed);
      throw PeerError(id, concat("rank ", id, " cannot ", labelled.label, " of shared memory at ",
                                 call.place()));
    }

    std::erase_if(allocations_, [](const auto& entry) { return entry.second.expired(); });
    allocations_.emplace_back(++last_id_, segment);
    Allocation allocation{segment, segment->part(rank()), {}};
    for (int peer = 0; peer < size(); ++peer) allocation.peers.push_back(segment->part(peer));
    return allocation;
  }

 private:
  WorkPtr start(Collective collective) override {
    if (std::exchange(deadline_extended_, false)) rounds_.extend_deadline(Seconds(0));
    SharedLocation location = locate(collective.buffer);
    return queue_.push(std::move(collective), std::move(location));
  }

  SharedLocation locate(const Buffer& buffer) const {
    if (buffer.bytes() <= sizeof(RoundHeader::payload)) return {};
    for (const auto& [id, weak] : allocations_) {
      auto segment = weak.lock();
      if (segment && segment->part_holds(rank(), buffer.data, buffer.bytes())) {
        return {id, std::move(segment)};
      }
    }
    return {};
  }

  Sockets sockets_;
  Rounds rounds_;
  Queue queue_;
  std::vector<std::pair<std::uint64_t, std::weak_ptr<Segment>>> allocations_;
  std::uint64_t last_id_ = 0;
  bool deadline_extended_ = false;
};

}  // namespace
}  // namespace shm

std::unique_ptr<Communicator> connect_shm(Store& store, int rank, int size,
                                          const ShmOptions& options) {
  if (size == 1 && rank == 0)
    return std::make_unique<shm::Alone>(store.members(0, 1), options.timeout);
  return std::make_unique<shm::SharedMemory>(store, rank, size, options);
}

}  // namespace allstep::detail
