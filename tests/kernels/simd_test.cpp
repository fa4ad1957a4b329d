// The SIMD kernels against scalar code, on each instruction set that this machine has.

#include "runtime/kernels/simd.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <new>
#include <random>
#include <vector>

namespace allstep::detail {
namespace {

/// Around the widths of vectors, and of the kernels' runs.
constexpr std::array<std::size_t, 10> kCounts{0, 1, 3, 15, 16, 17, 65, 259, 1024, 2099};

/// Random numbers that start at a cache line and end with their allocation, so that the address
/// sanitizer sees a step past them.
template <typename T>
class Numbers {
 public:
  Numbers(std::size_t count, unsigned seed, double least = -1)
      : data_(static_cast<T*>(::operator new(count * sizeof(T), kLine))) {
    std::mt19937 random(seed);
    std::uniform_real_distribution<double> uniform(least, 1);
    for (std::size_t index = 0; index < count; ++index) {
      data()[index] = static_cast<T>(uniform(random));
      before.push_back(data()[index]);
    }
  }

  T* data() const { return data_.get(); }
  T& operator[](std::size_t index) const { return data()[index]; }

  std::vector<double> before;

 private:
  static constexpr std::align_val_t kLine{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kLine); }
  };

  std::unique_ptr<T, Free> data_;
};

/// The same elements on several ranks.
template <typename T>
struct OnRanks {
  OnRanks(int ranks, std::size_t count, unsigned seed) {
    for (int rank = 0; rank < ranks; ++rank) {
      pointers.push_back(
          reinterpret_cast<std::byte*>(copies.emplace_back(count, seed + rank).data()));
    }
  }

  double sum_before(std::size_t index) const {
    double sum = 0;
    for (const Numbers<T>& copy : copies) sum += copy.before[index];
    return sum;
  }

  std::vector<Numbers<T>> copies;
  std::vector<std::byte*> pointers;
};

template <typename T>
constexpr Precision kPrecision = sizeof(T) == 4 ? Precision::Single : Precision::Double;
/// A few roundings of numbers near 1.
template <typename T>
constexpr double kRounding = 16 * std::numeric_limits<T>::epsilon();

class Simd : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

template <typename T>
void expect_stored(std::size_t count, Write write) {
  const Numbers<T> source(count, 1);
  const Numbers<T> target(count, 2);
  const auto store = [&] {
    return store_scaled(kPrecision<T>, source.data(), 0.3, write, target.data(), count);
  };
  EXPECT_TRUE(store());
  for (std::size_t index = 0; index < count; ++index) {
    const double kept = write == Write::Add ? target.before[index] : 0;
    ASSERT_NEAR(target[index], 0.3 * source.before[index] + kept, kRounding<T>) << index;
  }
  for (std::size_t index = 0; index < count; index += 1 + (count - index) / 3) {
    source[index] = index % 2 == 0 ? std::numeric_limits<T>::infinity() : NAN;
    EXPECT_FALSE(store()) << index;
    source[index] = target[index] = 0;
  }
}

TEST_P(Simd, StoresScaledAndSeesWhatIsNotFinite) {
  for (const std::size_t count : kCounts) {
    for (const Write write : {Write::Replace, Write::Stream, Write::Add}) {
      SCOPED_TRACE(testing::Message() << count << " elements, write " << static_cast<int>(write));
      expect_stored<float>(count, write);
      expect_stored<double>(count, write);
    }
  }
}

template <typename T>
void expect_summed(std::size_t count, int ranks, bool in_place) {
  const OnRanks<T> sources(ranks, count, 1);
  const Numbers<T> apart(count, 9);
  const Numbers<T>& target = in_place ? sources.copies.back() : apart;
  const double found = sum_and_square(kPrecision<T>, sources.pointers, target.data(), count);
  double squares = 0;
  for (std::size_t index = 0; index < count; ++index) {
    ASSERT_NEAR(target[index], sources.sum_before(index), kRounding<T>) << index;
    squares += sources.sum_before(index) * sources.sum_before(index);
  }
  EXPECT_NEAR(found, squares, 2 * kRounding<T> * squares);
}

TEST_P(Simd, SumsAndSquares) {
  for (const std::size_t count : kCounts) {
    for (const int ranks : {1, 2, 3}) {
      for (const bool in_place : {false, true}) {
        SCOPED_TRACE(testing::Message() << count << " elements, " << ranks << " ranks");
        expect_summed<float>(count, ranks, in_place);
        expect_summed<double>(count, ranks, in_place);
      }
    }
  }
}

template <typename T>
void expect_updated(std::size_t count, int ranks, const UpdateCoefficients& update) {
  const OnRanks<T> gradients(ranks, count, 1);
  const OnRanks<T> weights(ranks, count, 5);
  const Numbers<T> first(count, 10);
  const Numbers<T> second(count, 11, /*least=*/0.1);
  const bool has_first = update.momentum != 0;
  apply_update(kPrecision<T>, update, gradients.pointers, weights.pointers,
               has_first ? first.data() : nullptr, update.adam ? second.data() : nullptr, count);
  for (std::size_t index = 0; index < count; ++index) {
    const double weight = weights.copies[0].before[index];
    const double gradient =
        gradients.sum_before(index) * update.gradient_scale + update.coupled_decay * weight;
    double direction = gradient;
    if (has_first) {
      direction = update.momentum * first.before[index] + update.gradient_share * gradient;
      ASSERT_NEAR(first[index], direction, kRounding<T>) << index;
    }
    if (update.nesterov) direction = gradient + update.momentum * direction;
    if (update.adam) {
      const double squares =
          update.beta2 * second.before[index] + (1 - update.beta2) * gradient * gradient;
      ASSERT_NEAR(second[index], squares, kRounding<T>) << index;
      direction /= std::sqrt(squares) * update.inverse_root_correction + update.eps;
    }
    ASSERT_NEAR(weights.copies[0][index],
                weight * update.weight_kept - update.step_size * direction, kRounding<T>)
        << index;
    for (const Numbers<T>& copy : weights.copies) ASSERT_EQ(copy[index], weights.copies[0][index]);
  }
}

TEST_P(Simd, UpdatesAsSgdAndAdamDo) {
  const std::array updates{
      UpdateCoefficients{.step_size = 0.1},
      UpdateCoefficients{.gradient_scale = 0.5,
                         .coupled_decay = 0.1,
                         .step_size = 0.1,
                         .momentum = 0.9,
                         .gradient_share = 0.8},
      UpdateCoefficients{
          .step_size = 0.1, .momentum = 0.9, .nesterov = true, .to_peers = Write::Stream},
      UpdateCoefficients{.adam = true,
                         .gradient_scale = 0.5,
                         .weight_kept = 0.99,
                         .step_size = 0.1,
                         .momentum = 0.9,
                         .gradient_share = 0.1,
                         .beta2 = 0.95,
                         .inverse_root_correction = 1.5,
                         .eps = 1e-3,
                         .to_peers = Write::Stream}};
  for (const std::size_t count : kCounts) {
    for (const int ranks : {1, 2, 3}) {
      for (const UpdateCoefficients& update : updates) {
        SCOPED_TRACE(testing::Message() << count << " elements, " << ranks << " ranks, update "
                                        << &update - updates.data());
        expect_updated<float>(count, ranks, update);
        expect_updated<double>(count, ranks, update);
      }
    }
  }
}

TEST_P(Simd, AFingerprintShowsAnyFlippedBitAndIsTheSameOnAllTargets) {
  for (const std::size_t count : kCounts) {
    const Numbers<float> numbers(count, 1);
    const std::size_t size = count * sizeof(float);
    const std::uint64_t whole = fingerprint(numbers.data(), size);
    auto* bytes = reinterpret_cast<unsigned char*>(numbers.data());
    for (std::size_t bit = 0; bit < 8 * size; bit += 1 + count / 16) {
      bytes[bit / 8] ^= 1U << bit % 8;
      ASSERT_NE(fingerprint(bytes, size), whole) << "bit " << bit << " of " << size << " bytes";
      bytes[bit / 8] ^= 1U << bit % 8;
    }
    hwy::SetSupportedTargetsForTest(0);
    EXPECT_EQ(fingerprint(bytes, size), whole);
    hwy::SetSupportedTargetsForTest(GetParam());
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Simd, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace allstep::detail
