#pragma once

#include <allstep/call.h>
#include <allstep/error.h>
#include <allstep/reduce_op.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "collectives/members.h"
#include "collectives/work.h"
#include "common/seconds.h"

namespace allstep::detail {

/// Bytes travel as UInt8.
enum class DataType : std::uint8_t {
  Float32,
  Float64,
  Float16,
  BFloat16,
  Int8,
  UInt8,
  Int32,
  Int64
};

std::size_t size_of(DataType type);
std::string_view name_of(DataType type);

enum class Operation : std::uint8_t {
  AllReduce,
  Broadcast,
  AllGather,
  ReduceScatter,
  Barrier,
  AllToAll
};

/// The memory that a collective works on, in place unless it has an `own_part`.
struct Buffer {
  void* data = nullptr;
  std::size_t count = 0;  ///< Elements.
  DataType type = DataType::UInt8;
  /// Held until the collective has ended, or on a device until each of the `producers` has been
  /// ordered after it. A caller's thread drops it.
  std::shared_ptr<void> owner;
  std::vector<Stream> producers;  ///< The collective runs after what is queued on these.
  /// Device backends only: where this rank's part lies instead. An all_gather() reads it from
  /// there. A reduce_scatter() writes it there, and changes nothing else. So does an all_to_all(),
  /// with every rank's copy of it.
  void* own_part = nullptr;
  /// Device backends only: a floating-point sum reads each element times one over the number of
  /// ranks, a factor that is rounded to their type.
  bool averaged = false;

  std::size_t bytes() const { return count * size_of(type); }
};

/// One call, as a backend receives it.
struct Collective {
  Operation operation = Operation::Barrier;
  Buffer buffer;
  ReduceOp op = ReduceOp::Sum;
  int root = 0;
  Call call;
  std::uint64_t sequence = 0;  ///< Counts from 1 on each communicator.
  /// Makes an AllGather a gather(), for a backend that can save work by that.
  std::vector<std::size_t> filled;

  /// A hash of all that the ranks must agree on.
  std::uint64_t signature() const;

  /// For example: #7 all_reduce(sum) of 64 float32 "loss" at train.cpp:31
  std::string describe() const;
};

/// Memory that is aligned to 64 bytes, and of the same size on every rank. It may outlive its
/// communicator.
struct Allocation {
  std::shared_ptr<void> owner;
  std::byte* data = nullptr;
  std::vector<std::byte*> peers;  ///< Every rank's copy if they are addressable, else empty.
};

/// What a rank has sent to other hosts.
struct Traffic {
  std::uint64_t bytes = 0;             ///< Before compression.
  std::uint64_t compressed_bytes = 0;  ///< The same messages as they left, compressed or not.
  double link_rate = 0;                ///< Bytes a second, of the slowest link. 0 if not measured.
};

/// Asynchronous collectives among a fixed set of ranks.
///
/// All ranks make the same calls in the same order, one thread at a time. Every wait has a deadline
/// and notices a dead peer. After a failure every later call fails too.
class Communicator {
 public:
  Communicator(Members members, Seconds timeout);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  const Members& members() const { return members_; }
  int rank() const { return members_.rank(); }
  int size() const { return members_.size(); }
  Seconds timeout() const { return timeout_; }
  /// Not collective. The deadline of this rank's later waits. Any thread may call it.
  virtual void set_timeout(Seconds timeout);
  /// How many collectives this rank has started.
  std::uint64_t calls() const { return sequence_; }

  [[nodiscard]] WorkPtr all_reduce(Buffer buffer, ReduceOp op, Call call = {});
  [[nodiscard]] WorkPtr broadcast(Buffer buffer, int root, Call call = {});
  /// The buffer is size() equal parts. Rank r supplies part r and receives the others.
  [[nodiscard]] WorkPtr all_gather(Buffer buffer, Call call = {});
  /// An all_gather() of which only the root needs the result, and of part r only the first
  /// `filled[r]` bytes. All ranks give the same numbers.
  [[nodiscard]] WorkPtr gather(Buffer buffer, int root, std::vector<std::size_t> filled,
                               Call call = {});
  /// The buffer is size() equal parts. Rank r receives part r; its other parts become unspecified.
  [[nodiscard]] WorkPtr reduce_scatter(Buffer buffer, ReduceOp op, Call call = {});
  /// Device backends only. The buffer is size() equal parts. Rank r receives part r of each rank,
  /// in rank order, at `own_part`, which is as long as the buffer and has the same owner.
  [[nodiscard]] WorkPtr all_to_all(Buffer buffer, Call call = {});
  [[nodiscard]] WorkPtr barrier(Call call = {});

  /// "shm", "mpi" or "nccl".
  virtual std::string_view backend() const = 0;

  /// Whether the collectives work on a device's memory, and are queued on its streams.
  virtual bool is_on_device() const { return false; }

  /// So far. Only the backends for host memory on several hosts count it.
  virtual Traffic traffic() const { return {}; }

  /// Collective. Zeroed host memory on which this backend's collectives are fastest.
  virtual Allocation allocate(std::size_t bytes, const Call& call);

  /// Collective. Tells whether all ranks have passed true.
  using AllAgree = std::function<bool(bool)>;

  /// Collective. Uninitialised device memory that collectives reach without copies, or on all ranks
  /// none. Its owner may be dropped while work on it is still queued on `stream`.
  virtual Allocation allocate_registered(std::size_t /*bytes*/, Stream /*stream*/,
                                         const AllAgree& /*all_agree*/) {
    return {};
  }
  /// Whether an address lies in such memory. If one rank's buffer does, all ranks' buffers must, at
  /// the same offset.
  virtual bool is_registered(const void* /*address*/) const { return false; }

  /// Not collective. Peers that wait for this rank give it `extra` time, until its next collective.
  virtual void extend_timeout(Seconds extra) = 0;

  /// Throws if a collective is known to have failed, even one that nobody has waited for. Never
  /// waits.
  virtual void throw_if_failed() {}

  /// Once its abort signal is raised: waits until its threads have let go of the callers' host
  /// memory.
  virtual void drain() {}

  /// Whether destroying it now would wait for an abort that is under way.
  virtual bool is_aborting() const { return false; }

  /// Device backends only; others return false. Queues on `stream` a write to `flag`, one Float32
  /// or UInt8 on the device: 1 if the communicator has failed by the time that it runs, else 0.
  virtual bool write_failure_flag(const Buffer& /*flag*/, Stream /*stream*/) { return false; }

  /// Has `check` called a few times a second by a thread that is blocked in Work::wait(). If it
  /// throws, so does the wait. Set it before the first collective.
  void set_interrupt_check(std::function<void()> check) { interrupt_check_ = std::move(check); }
  void check_interrupt() const {
    members_.check_alarm();
    if (interrupt_check_ && !is_in_continuation()) interrupt_check_();
  }

 protected:
  /// Receives each call once it is checked and numbered.
  virtual WorkPtr start(Collective collective) = 0;

 private:
  WorkPtr submit(Collective collective);

  Members members_;
  std::atomic<Seconds> timeout_;
  std::atomic<std::uint64_t> sequence_ = 0;
  std::function<void()> interrupt_check_;
};

}  // namespace allstep::detail
