#include "collectives/shm/rounds.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

#include "collectives/diagnosis.h"
#include "common/text.h"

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
struct Rounds::Board {
  struct alignas(2 * kCacheLine) Post {
    std::atomic<std::uint32_t> round;
    Notice notice;
  };
  static_assert(offsetof(Post, notice) + sizeof(Notice) == kCacheLine);

  std::array<Post, 2> posts;
  alignas(2 * kCacheLine) std::atomic<int> sleeps_on;  ///< 1 + the peer, or 0.
  std::atomic<int> core;                               ///< Where it last ran.
  std::atomic<bool> left;
  std::atomic<int> culprit;  ///< 1 + the rank that it gave up on, or 0.
  std::atomic<double> excused_until;
  pid_t process;
  cpu_set_t allowed_cores;
  std::array<char, 1024> call;  ///< Filled only after a mismatch, as is the next.
  bool call_is_in_model;
};

Rounds::Rounds(Sockets& sockets, int rank, int size, std::size_t staging_bytes, Seconds timeout,
               Seconds patience)
    : rank_(rank),
      size_(size),
      staging_bytes_(std::max(staging_bytes / kCacheLine, std::size_t(size)) * kCacheLine),
      timeout_(timeout),
      patience_(patience),
      file_(sockets.share(rank == 0 ? Segment::create_file(sizeof(Board) + 2 * staging_bytes_, size)
                                    : FileDescriptor())),
      segment_(file_, sizeof(Board) + 2 * staging_bytes_, rank, size) {
  struct flock lock = life_lock(rank);
  if (::fcntl(file_.get(), F_SETLK, &lock) != 0) throw_errno("lock shared memory");
  Board& mine = board(rank);
  mine.process = ::getpid();
  mine.core = -1;
  ::sched_getaffinity(0, sizeof mine.allowed_cores, &mine.allowed_cores);
  sockets.meet();

  cpu_set_t cores{};
  for (int peer = 0; peer < size; ++peer) CPU_OR(&cores, &cores, &board(peer).allowed_cores);
  oversubscribed_ = CPU_COUNT(&cores) < size;
}

Rounds::~Rounds() { board(rank_).left = true; }

Rounds::Board& Rounds::board(int rank) const {
  return *reinterpret_cast<Board*>(segment_.part(rank));
}

std::byte* Rounds::staging(int rank, std::uint32_t round) const {
  return segment_.part(rank) + sizeof(Board) + round % 2 * staging_bytes_;
}

const Notice& Rounds::notice(int rank) const { return board(rank).posts[round_ % 2].notice; }

bool Rounds::has_arrived(int rank) const { return board(rank).posts[round_ % 2].round == round_; }

void Rounds::excuse(Seconds extra) { board(rank_).excused_until = (now() + extra).count(); }

void Rounds::blame(int culprit) { board(rank_).culprit = culprit + 1; }

void Rounds::open(Notice notice, const Waiter& waiter) {
  notice.signature = waiter.collective.signature();
  exchange(notice, waiter);
  for (int peer = 0; peer < size_; ++peer) {
    if (this->notice(peer).signature != notice.signature) report_mismatch(waiter);
  }
}

void Rounds::exchange(const Notice& notice, const Waiter& waiter) {
  Board& mine = board(rank_);
  if (const int core = ::sched_getcpu(); mine.core.load(std::memory_order_relaxed) != core) {
    mine.core.store(core, std::memory_order_relaxed);
  }
  Board::Post& post = mine.posts[++round_ % 2];
  // The store below waits for its line, and meanwhile the peers' can come.
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) __builtin_prefetch(&board(peer).posts[round_ % 2]);
  }
  post.notice = notice;
  post.round = round_;  // Sequentially consistent: a sleeper sees this, or is seen below.
  for (int peer = 0; peer < size_; ++peer) {
    if (board(peer).sleeps_on == rank_ + 1) {
      ::syscall(SYS_futex, &post.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
      break;
    }
  }
  for (int peer = 0; peer < size_; ++peer) {
    if (!has_arrived(peer) && !(waiter.may_spin && spin_for(peer))) sleep_for(peer, waiter);
  }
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
  while (board(peer).core.load(std::memory_order_relaxed) != ::sched_getcpu() && now() < end) {
    if (burst()) return true;
  }
  return false;
}

void Rounds::sleep_for(int peer, const Waiter& waiter) const {
  const Seconds begin = now();
  bool warned = false;
  std::atomic<std::uint32_t>& word = board(peer).posts[round_ % 2].round;
  while (true) {
    board(rank_).sleeps_on = peer + 1;
    if (const std::uint32_t seen = word; seen != round_) {
      ::syscall(SYS_futex, &word, FUTEX_WAIT, seen, &kNap, nullptr, 0);
    }
    board(rank_).sleeps_on = 0;
    if (has_arrived(peer)) return;

    waiter.check_abort();
    std::vector<int> late;
    Seconds counted_from = begin;
    for (int other = peer; other < size_; ++other) {
      if (has_arrived(other)) continue;
      check_present(other, waiter.collective);
      late.push_back(other);
      counted_from = std::max(counted_from, Seconds(board(other).excused_until));
    }
    if (late.empty()) return;
    if (now() - counted_from > timeout_) {
      throw timeout_error(rank_, late, now() - begin, waiter.collective.describe());
    }
    if (!warned && now() - counted_from > patience_) {
      warned = true;
      warn_late(rank_, late, now() - begin, waiter.collective.describe());
    }
  }
}

bool Rounds::is_alive(int rank) const {
  // A process does not see its own locks, and ranks may be threads of one.
  if (board(rank).process == board(rank_).process) return true;
  struct flock lock = life_lock(rank);
  return ::fcntl(file_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void Rounds::check_present(int peer, const Collective& collective) const {
  const bool alive = is_alive(peer);
  const bool left = board(peer).left;
  const int culprit = board(peer).culprit - 1;
  // A peer may arrive and end between two looks, which is no fault.
  if ((alive && !left && culprit < 0) || has_arrived(peer)) return;
  if (culprit >= 0) {
    throw PeerError(culprit, concat("rank ", peer, " gave up waiting for rank ", culprit,
                                    ", so rank ", rank_, " cannot end ", collective.describe()));
  }
  if (left) throw left_error(rank_, peer, collective.describe());
  throw died_error(rank_, peer, collective.describe());
}

void Rounds::report_mismatch(const Waiter& waiter) {
  // Every rank has seen the same signatures, so all come here.
  auto& mine = board(rank_).call;
  waiter.collective.describe().copy(mine.data(), mine.size() - 1);
  board(rank_).call_is_in_model = waiter.collective.call.in_model;
  next(waiter);
  std::vector<MismatchError::RankCall> calls;
  calls.reserve(size_);
  for (int peer = 0; peer < size_; ++peer) {
    calls.push_back({peer, board(peer).call.data(), board(peer).call_is_in_model});
  }
  throw mismatch_error(std::move(calls));
}

}  // namespace allstep::detail::shm
