#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "runtime/comm/comm.h"

namespace allstep::detail {

/// Flags, small numbers and digests of several owners, in one all-reduce of their maxima on the
/// host. An owner adds a field, and reads the result with the handle that it got.
class FusedAllReduce {
 public:
  struct Numbers {
    std::size_t begin;
    std::size_t count;
  };
  struct Flag {
    std::size_t place;
  };
  struct Digest {
    std::size_t place;
  };
  struct Doubles {
    std::size_t begin;
    std::size_t count;
    int ranks;
  };

  Numbers add_numbers(std::span<const std::uint8_t> numbers) {
    bytes_.insert(bytes_.end(), numbers.begin(), numbers.end());
    return {bytes_.size() - numbers.size(), numbers.size()};
  }

  Flag add_flag(bool flag) {
    bytes_.push_back(flag ? 1 : 0);
    return {bytes_.size() - 1};
  }

  /// A rank without a digest has no say.
  Digest add_digest(std::optional<std::uint64_t> digest) {
    const std::size_t place = bytes_.size();
    const std::uint64_t folded = digest ? *digest ^ (*digest >> 24) : 0;
    for (std::size_t byte = 0; byte < kDigestBytes; ++byte) {
      const auto value = static_cast<std::uint8_t>(folded >> (8 * byte));
      bytes_.push_back(value);
      bytes_.push_back(digest ? UINT8_MAX - value : 0);
    }
    return {place};
  }

  /// Numbers to be summed. Each rank's bytes have a place of their own, so keep them few.
  Doubles add_doubles(std::span<const double> numbers, int rank, int ranks) {
    const std::size_t begin = bytes_.size();
    bytes_.resize(begin + ranks * numbers.size_bytes());
    std::ranges::copy(std::as_bytes(numbers), std::as_writable_bytes(std::span(bytes_))
                                                  .subspan(begin + rank * numbers.size_bytes())
                                                  .begin());
    return {begin, numbers.size(), ranks};
  }

  /// Collective.
  void run(Comm& group, const Call& call) {
    bytes_ = group.reduce(std::move(bytes_), ReduceOp::Max, call);
  }

  std::span<const std::uint8_t> highest(Numbers numbers) const {
    return std::span(bytes_).subspan(numbers.begin, numbers.count);
  }

  std::vector<double> sums(Doubles doubles) const {
    std::vector<double> sums(doubles.count);
    for (std::size_t each = 0; each < doubles.ranks * doubles.count; ++each) {
      double number = 0;
      std::memcpy(&number, &bytes_[doubles.begin + each * sizeof(double)], sizeof(double));
      sums[each % doubles.count] += number;
    }
    return sums;
  }

  bool any(Flag flag) const { return bytes_[flag.place] != 0; }

  bool differs(Digest digest) const {
    for (std::size_t byte = 0; byte < kDigestBytes; ++byte) {
      // The highest value and the complement of the lowest.
      const std::size_t place = digest.place + 2 * byte;
      if (bytes_[place] + bytes_[place + 1] > UINT8_MAX) return true;
    }
    return false;
  }

 private:
  static constexpr std::size_t kDigestBytes = 5;

  std::vector<std::uint8_t> bytes_;
};

/// Like FusedAllReduce, for sums.
class FusedSum {
 public:
  struct Field {
    std::size_t place;
  };

  struct Fields {
    std::size_t begin;
    std::size_t count;
  };

  Fields add(std::span<const double> values) {
    values_.insert(values_.end(), values.begin(), values.end());
    return {values_.size() - values.size(), values.size()};
  }
  Field add(double value) {
    values_.push_back(value);
    return {values_.size() - 1};
  }
  /// Counts the ranks on which `holds` is true.
  Field count(bool holds) { return add(holds ? 1 : 0); }

  /// Collective.
  void run(Comm& group, const Call& call) {
    values_ = group.reduce(std::move(values_), ReduceOp::Sum, call);
  }

  double operator[](Field field) const { return values_[field.place]; }
  std::span<const double> operator[](Fields fields) const {
    return std::span(values_).subspan(fields.begin, fields.count);
  }

 private:
  std::vector<double> values_;
};

}  // namespace allstep::detail
