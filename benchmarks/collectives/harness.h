#pragma once

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

// What allstep-bench and bare_mpi share, so that they measure and report alike.
namespace allstep::bench {

inline constexpr const char* kDefaultSizes = "4096,65536,1048576,26214400,104857600";

class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Reads a list such as "4096,64K,1M".
inline std::vector<std::size_t> parse_sizes(std::string_view list) {
  constexpr std::size_t kMost = std::size_t{1} << 40;
  std::vector<std::size_t> sizes;
  for (std::size_t begin = 0, end = 0; begin <= list.size(); begin = end + 1) {
    end = std::min(list.find(',', begin), list.size());
    const std::string_view item = list.substr(begin, end - begin);
    std::size_t number = 0;
    const auto [rest, error] = std::from_chars(item.begin(), item.end(), number);
    const std::string_view unit(rest, item.end());
    const int shift = unit.empty()  ? 0
                      : unit == "K" ? 10
                      : unit == "M" ? 20
                      : unit == "G" ? 30
                                    : -1;
    if (error != std::errc() || shift < 0 || number == 0 || number > kMost >> shift ||
        (number << shift) % sizeof(float) != 0) {
      throw UsageError("--bytes takes positive multiples of 4, such as 4096,64K,1M, not \"" +
                       std::string(item) + '"');
    }
    sizes.push_back(number << shift);
  }
  return sizes;
}

/// Inputs are small whole numbers, so their sums are exact in any order and known beforehand. They
/// differ by rank, place and round, which exposes a lost, misplaced or stale piece.
inline constexpr int kPeriod = 251;

inline void fill(std::span<float> values, int rank, int round) {
  const std::size_t head = std::min<std::size_t>(kPeriod, values.size());
  for (std::size_t at = 0; at < head; ++at) {
    values[at] = static_cast<float>((at + round) % kPeriod + rank);
  }
  for (std::size_t at = head; at < values.size(); at += head) {
    std::copy_n(values.begin(), std::min(head, values.size() - at), values.begin() + at);
  }
}

inline void check(std::span<const float> sums, int ranks, int round) {
  for (std::size_t at = 0; at < sums.size(); ++at) {
    const std::size_t expected = (at + round) % kPeriod * ranks + ranks * (ranks - 1) / 2;
    if (sums[at] == static_cast<float>(expected)) continue;
    throw std::runtime_error("wrong sum at element " + std::to_string(at) + " of " +
                             std::to_string(sums.size()) + ": " + std::to_string(sums[at]) +
                             ", not " + std::to_string(expected));
  }
}

/// A buffer of float32 on every rank, and the way to sum it.
class Subject {
 public:
  virtual ~Subject() = default;

  virtual void fill(int round) = 0;
  virtual void check(int round) = 0;
  virtual void barrier() = 0;
  /// Returns when the sum is there.
  virtual void all_reduce() = 0;
  /// Leaves each value's maximum over the ranks.
  virtual void take_slowest(std::vector<double>& seconds) = 0;
};

/// The median over rounds of the slowest rank's time. `rounds` 0 picks a number to suit the size.
inline double median_seconds(Subject& subject, std::size_t bytes, int rounds) {
  if (rounds == 0) rounds = std::clamp<std::size_t>((std::size_t{1} << 29) / bytes, 11, 1001);
  const int warm_up = rounds / 10 + 2;
  std::vector<double> seconds;
  for (int round = 0; round < warm_up + rounds; ++round) {
    subject.fill(round);
    // Ranks leave the first barrier as far apart as it takes one of them to wake.
    subject.barrier();
    subject.barrier();
    const auto begin = std::chrono::steady_clock::now();
    subject.all_reduce();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - begin;
    if (round >= warm_up) seconds.push_back(taken.count());
    if (round == 0 || round + 1 == warm_up + rounds) subject.check(round);
  }
  subject.take_slowest(seconds);
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

/// Prints a line per size, as JSON or under a heading.
class Report {
 public:
  Report(std::string backend, std::string memory, int ranks, bool json)
      : backend_(std::move(backend)), memory_(std::move(memory)), ranks_(ranks), json_(json) {}

  void add(std::size_t bytes, double seconds) {
    const double bus_gb = static_cast<double>(bytes) / seconds * 2 * (ranks_ - 1) / ranks_ / 1e9;
    std::cout << std::fixed << std::setprecision(3);
    if (json_) {
      std::cout << R"({"bytes": )" << bytes << R"(, "microseconds": )" << seconds * 1e6
                << R"(, "bus_gb_per_second": )" << bus_gb << R"(, "backend": ")" << backend_
                << R"(", "memory": ")" << memory_ << R"(", "ranks": )" << ranks_ << "}\n";
    } else {
      if (lines_ == 0) {
        std::cout << "float32 all-reduce, backend " << backend_ << ", " << memory_ << " memory, "
                  << ranks_ << (ranks_ == 1 ? " rank" : " ranks") << ", sums checked\n"
                  << "       bytes   microseconds    bus GB/s\n";
      }
      std::cout << std::setprecision(2) << std::setw(12) << bytes << std::setw(15) << seconds * 1e6
                << std::setw(12) << bus_gb << '\n';
    }
    ++lines_;
    std::cout.flush();
  }

 private:
  std::string backend_;
  std::string memory_;
  int ranks_;
  bool json_;
  int lines_ = 0;
};

}  // namespace allstep::bench
