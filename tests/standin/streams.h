#pragma once

#include <cstdint>
#include <future>
#include <mutex>
#include <vector>

namespace allstep::standin {

/// For each stream, how many of its launches are known to have ended.
class Clock {
 public:
  std::uint64_t operator[](int stream) const;
  void tick(int stream);
  void merge(const Clock& other);
  bool covers(const Clock& other) const;

 private:
  std::vector<std::uint64_t> ticks_;
};

/// A place in a stream, as an event holds it.
struct Moment {
  Clock clock;
  /// Operators run at once in the thread that launches them, but collectives do take time.
  std::vector<std::shared_future<void>> collectives;

  bool has_passed() const;
  void await() const;
};

/// What each stream, and the host, has waited for. Streams are numbers, and 0 is the default one.
class Streams {
 public:
  /// As LibTorch's, the pool hands its streams out in turn.
  static constexpr int kPooled = 32;

  int from_pool();
  /// A stream outside the pool, for the NCCL backend.
  int add();

  /// Numbers a launch, and returns all that it comes after.
  Moment launch(int stream);
  Moment now(int stream);
  /// Where all streams are.
  Moment now();
  void make_wait(int stream, const Moment& moment);

  /// What the host has seen end comes before all that it launches later.
  Clock host_has_seen(const Clock& clock);

 private:
  std::mutex mutex_;
  std::vector<Moment> streams_ = std::vector<Moment>(kPooled + 1);
  Clock host_;
  int handed_out_ = 0;
};

}  // namespace allstep::standin
