#include "collectives/shm/rounds.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>
#include <utility>

#include "collectives/diagnosis.h"
#include "common/cpus.h"

namespace allstep::detail::shm {
namespace {

// Waking from a sleep takes tens of microseconds, so a rank with a core of its own spins through
// the usual skew between ranks.
constexpr Seconds kSpin{1e-3};
constexpr timespec kNap{.tv_sec = 0, .tv_nsec = 20'000'000};

Seconds now() { return std::chrono::steady_clock::now().time_since_epoch(); }

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// A record lock is dropped when its process ends, and unlike a socket is not kept by forked
/// children.
struct flock life_lock(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

/// The head of each rank's part of the segment; its two staging areas follow. Fields that change
/// at different times are two cache lines apart, because processors fetch lines in pairs.
struct Rounds::RankState {
  struct alignas(2 * kCacheLine) HeaderSlot {
    std::atomic<std::uint32_t> round;
    RoundHeader header;
  };
  static_assert(offsetof(HeaderSlot, header) + sizeof(RoundHeader) == kCacheLine);

  std::array<HeaderSlot, 2> slots;
  alignas(2 * kCacheLine) std::atomic<int> sleeps_on;  ///< 1 + the peer, or 0.
  std::atomic<int> core;                               ///< Where it last ran.
  std::atomic<bool> left;
  std::atomic<bool> warned_of;  ///< Its peers set this.
  std::atomic<int> culprit;     ///< 1 + the id of the rank that it gave up on, or 0.
  std::atomic<PeerError::Cause> cause;
  std::atomic<double> extended_until;
  pid_t process;
  cpu_set_t allowed_cores;
  std::array<char, 1024> call;  ///< Filled only after a mismatch, as is the next.
  bool call_is_in_model;
};

Rounds::Rounds(Sockets& sockets, const Communicator& owner, std::size_t staging_bytes)
    : members_(owner.members()),
      rank_(owner.rank()),
      size_(owner.size()),
      staging_bytes_(std::max(staging_bytes / kCacheLine, std::size_t(size_)) * kCacheLine),
      owner_(owner),
      file_(sockets.share(rank_ == 0
                              ? Segment::create_file(sizeof(RankState) + 2 * staging_bytes_, size_)
                              : FileDescriptor())),
      segment_(file_, sizeof(RankState) + 2 * staging_bytes_, rank_, size_) {
  struct flock lock = life_lock(rank_);
  if (::fcntl(file_.get(), F_SETLK, &lock) != 0) throw_errno("lock shared memory");
  RankState& mine = state_of(rank_);
  mine.process = ::getpid();
  mine.core = -1;
  ::sched_getaffinity(0, sizeof mine.allowed_cores, &mine.allowed_cores);
  sockets.meet();

  // A process does not see its own locks. Ids alone would not tell, as each container has its own.
  for (int peer = 0; peer < size_; ++peer) {
    in_this_process_.push_back(state_of(peer).process == mine.process && !holds_lock(peer));
  }

  cpu_set_t cores{};
  for (int peer = 0; peer < size_; ++peer) CPU_OR(&cores, &cores, &state_of(peer).allowed_cores);
  oversubscribed_ = std::min(CPU_COUNT(&cores), cpu_quota()) < size_;
}

Rounds::~Rounds() { state_of(rank_).left = true; }

Rounds::RankState& Rounds::state_of(int rank) const {
  return *reinterpret_cast<RankState*>(segment_.part(rank));
}

std::byte* Rounds::staging(int rank, std::uint32_t round) const {
  return segment_.part(rank) + sizeof(RankState) + round % 2 * staging_bytes_;
}

const RoundHeader& Rounds::header(int rank) const {
  return state_of(rank).slots[round_ % 2].header;
}

bool Rounds::has_arrived(int rank) const {
  return state_of(rank).slots[round_ % 2].round == round_;
}

void Rounds::extend_deadline(Seconds extra) {
  state_of(rank_).extended_until = (now() + extra).count();
}

void Rounds::blame(const PeerError& error) {
  state_of(rank_).cause = error.cause();
  state_of(rank_).culprit = error.rank() + 1;
}

bool Rounds::take_warning() {
  std::atomic<bool>& warned_of = state_of(rank_).warned_of;
  return warned_of && warned_of.exchange(false);
}

void Rounds::open(RoundHeader header, const Collective& collective) {
  header.signature = collective.signature();
  publish(header);
}

bool Rounds::await_opening(const Waiter& waiter) {
  if (!await_peers(waiter)) return false;
  for (int peer = 0; peer < size_; ++peer) {
    if (header(peer).signature != header(rank_).signature) report_mismatch(waiter);
  }
  return true;
}

void Rounds::next(const Waiter& waiter) {
  publish({});
  while (!await_peers(waiter)) waiter.check_abort();
}

void Rounds::publish(const RoundHeader& header) {
  awaited_ = -1;
  RankState& mine = state_of(rank_);
  if (const int core = ::sched_getcpu(); mine.core.load(std::memory_order_relaxed) != core) {
    mine.core.store(core, std::memory_order_relaxed);
  }
  RankState::HeaderSlot& slot = mine.slots[++round_ % 2];
  // The store below waits for its line, and meanwhile the peers' can come.
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) __builtin_prefetch(&state_of(peer).slots[round_ % 2]);
  }
  slot.header = header;
  slot.round = round_;  // Sequentially consistent: a sleeper sees this, or is seen below.
  for (int peer = 0; peer < size_; ++peer) {
    if (state_of(peer).sleeps_on == rank_ + 1) {
      ::syscall(SYS_futex, &slot.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
      break;
    }
  }
}

bool Rounds::await_peers(const Waiter& waiter) {
  for (int peer = 0; peer < size_; ++peer) {
    if (has_arrived(peer) || (waiter.may_spin && peer != awaited_ && spin_for(peer))) continue;
    if (!nap_for(peer, waiter.collective)) return false;
  }
  return true;
}

bool Rounds::spin_for(int peer) const {
  const auto burst = [&] {
    for (int turn = 0; turn < 64; ++turn) {
      if (has_arrived(peer)) return true;
      relax();
    }
    return false;
  };
  if (burst()) return true;
  if (oversubscribed_) return false;
  const Seconds end = now() + kSpin;
  while (state_of(peer).core.load(std::memory_order_relaxed) != ::sched_getcpu() && now() < end) {
    if (burst()) return true;
  }
  return false;
}

bool Rounds::nap_for(int peer, const Collective& collective) {
  if (std::exchange(awaited_, peer) != peer) deadline_.emplace(owner_.timeout());
  std::atomic<std::uint32_t>& word = state_of(peer).slots[round_ % 2].round;
  state_of(rank_).sleeps_on = peer + 1;
  if (const std::uint32_t seen = word; seen != round_) {
    ::syscall(SYS_futex, &word, FUTEX_WAIT, seen, &kNap, nullptr, 0);
  }
  state_of(rank_).sleeps_on = 0;
  if (has_arrived(peer)) return true;

  members_.check_alarm();
  std::vector<int> late;
  Seconds extended_until{0};
  for (int other = peer; other < size_; ++other) {
    if (has_arrived(other)) continue;
    check_present(other, collective);
    late.push_back(other);
    extended_until = std::max(extended_until, Seconds(state_of(other).extended_until));
  }
  if (late.empty()) return true;
  if (check_deadline(deadline_.value(), members_.id(), members_.ids_of(late), collective.describe(),
                     now() - extended_until)) {
    for (const int other : late) state_of(other).warned_of = true;
  }
  return false;
}

bool Rounds::holds_lock(int rank) const {
  struct flock lock = life_lock(rank);
  return ::fcntl(file_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void Rounds::check_present(int peer, const Collective& collective) const {
  const bool alive = in_this_process_[peer] || holds_lock(peer);
  const bool left = state_of(peer).left;
  const int culprit = state_of(peer).culprit - 1;
  // A peer may arrive and end between two looks, which is no fault.
  if ((alive && !left && culprit < 0) || has_arrived(peer)) return;
  const int id = members_.id_of(peer);
  const std::string call = collective.describe();
  if (culprit >= 0) throw gave_up_error(members_.id(), id, culprit, state_of(peer).cause, call);
  if (left) throw left_error(members_.id(), id, call);
  throw died_error(members_.id(), id, call);
}

void Rounds::report_mismatch(const Waiter& waiter) {
  // Every rank has seen the same signatures, so all come here.
  auto& mine = state_of(rank_).call;
  waiter.collective.describe().copy(mine.data(), mine.size() - 1);
  state_of(rank_).call_is_in_model = waiter.collective.call.in_model;
  next(waiter);
  std::vector<MismatchError::RankCall> calls;
  calls.reserve(size_);
  for (int peer = 0; peer < size_; ++peer) {
    calls.push_back(
        {members_.id_of(peer), state_of(peer).call.data(), state_of(peer).call_is_in_model});
  }
  throw mismatch_error(std::move(calls));
}

}  // namespace allstep::detail::shm
