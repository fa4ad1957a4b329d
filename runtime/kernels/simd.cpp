#include "runtime/kernels/simd.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "common/prefetch.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/kernels/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace allstep::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Each kernel takes whole vectors from `index` on and moves it. It runs once with the widest
// vectors, and once with single lanes for the rest.
template <typename T>
using Wide = hn::ScalableTag<T>;
template <typename T>
using Lane = hn::CappedTag<T, 1>;

template <typename T>
constexpr std::size_t kAhead = kPrefetchBytes / sizeof(T);

template <class D>
HWY_INLINE hn::Vec<D> constant(D d, double value) {
  return hn::Set(d, static_cast<hn::TFromD<D>>(value));
}

template <class D, class List>
HWY_INLINE hn::Vec<D> sum_at(D d, const List& copies, std::size_t index) {
  using T = hn::TFromD<D>;
  for (const std::byte* copy : copies)
    __builtin_prefetch(copy + index * sizeof(T) + kPrefetchBytes);
  auto sum = hn::LoadU(d, reinterpret_cast<const T*>(copies[0]) + index);
  for (std::size_t copy = 1; copy < copies.size(); ++copy) {
    sum = hn::Add(sum, hn::LoadU(d, reinterpret_cast<const T*>(copies[copy]) + index));
  }
  return sum;
}

template <class D, typename T = hn::TFromD<D>>
HWY_INLINE void put(D d, hn::Vec<D> value, Write write, T* target) {
  if constexpr (hn::MaxLanes(D()) > 1) {
    if (write == Write::Stream) return hn::Stream(value, d, target);
    prefetch_to_write(target + kAhead<T>);
  }
  hn::StoreU(value, d, target);
}

/// Takes `kRuns` equal runs side by side, because one alone cannot keep the memory busy.
template <std::size_t kRuns, class D, typename T = hn::TFromD<D>>
HWY_INLINE bool store_vectors(D d, const T* source, double scale, Write write, T* target,
                              std::size_t& index, std::size_t count) {
  const auto factor = constant(d, scale);
  const std::size_t unit = kRuns == 1 ? hn::Lanes(d) : std::max(hn::Lanes(d), 64 / sizeof(T));
  const std::size_t run = (count - index) / (kRuns * unit) * unit;
  const std::size_t end = index + run;
  auto marks = hn::Zero(d);
  for (std::size_t first = index; first < end; first += hn::Lanes(d)) {
    for (std::size_t at = first; at < first + kRuns * run; at += run) {
      __builtin_prefetch(source + at + kAhead<T>, 0, 2);
      auto value = hn::Mul(hn::LoadU(d, source + at), factor);
      if (write == Write::Add) value = hn::Add(value, hn::LoadU(d, target + at));
      put(d, value, write, target + at);
      marks = hn::Or(marks, hn::Mul(value, hn::Zero(d)));  // NaN unless the value is finite.
    }
  }
  index += kRuns * run;
  return hn::AllFalse(d, hn::IsNaN(marks));
}

template <typename T>
bool store_as(const void* from, double scale, Write write, void* to, std::size_t count) {
  const auto* source = static_cast<const T*>(from);
  auto* target = static_cast<T*>(to);
  std::size_t index = 0;
  const bool finite = store_vectors<4>(Wide<T>(), source, scale, write, target, index, count);
  if (write == Write::Stream) hwy::FlushStream();
  return store_vectors<1>(Lane<T>(), source, scale, write, target, index, count) && finite;
}

template <class D, typename T = hn::TFromD<D>>
HWY_INLINE double square_vectors(D d, Copies sources, T* target, std::size_t& index,
                                 std::size_t count) {
  const bool in_place = sources.size() == 1 && reinterpret_cast<T*>(sources[0]) == target;
  auto squares = hn::Zero(d);
  for (; index + hn::Lanes(d) <= count; index += hn::Lanes(d)) {
    const auto sum = sum_at(d, sources, index);
    if (!in_place) hn::StoreU(sum, d, target + index);
    squares = hn::MulAdd(sum, sum, squares);
  }
  return hn::GetLane(hn::SumOfLanes(d, squares));
}

template <typename T>
double square_as(Copies sources, void* to, std::size_t count) {
  // Short runs keep float32's rounding out of the total.
  constexpr std::size_t kRun = 1024;
  auto* target = static_cast<T*>(to);
  double total = 0;
  std::size_t index = 0;
  for (std::size_t end = kRun; end < count + kRun; end += kRun) {
    total += square_vectors(Wide<T>(), sources, target, index, std::min(end, count));
  }
  return total + square_vectors(Lane<T>(), sources, target, index, count);
}

template <bool kAdam, class D, class List, typename T = hn::TFromD<D>>
HWY_INLINE std::size_t update_vectors(D d, const UpdateCoefficients update, const List gradients,
                                      const List weights, T* first, T* second, std::size_t index,
                                      std::size_t count) {
  const auto scale = constant(d, update.gradient_scale);
  const auto decay = constant(d, update.coupled_decay);
  const auto kept = constant(d, update.weight_kept);
  const auto step_size = constant(d, update.step_size);
  const auto momentum = constant(d, update.momentum);
  const auto share = constant(d, update.gradient_share);
  const auto beta2 = constant(d, update.beta2);
  const auto square_share = constant(d, 1 - update.beta2);
  const auto correction = constant(d, update.inverse_root_correction);
  const auto eps = constant(d, update.eps);
  for (; index + hn::Lanes(d) <= count; index += hn::Lanes(d)) {
    const auto weight = hn::LoadU(d, reinterpret_cast<const T*>(weights[0]) + index);
    auto gradient = hn::Mul(sum_at(d, gradients, index), scale);
    if (update.coupled_decay != 0) gradient = hn::MulAdd(weight, decay, gradient);
    auto direction = gradient;
    if (kAdam || first != nullptr) {
      direction = hn::MulAdd(hn::LoadU(d, first + index), momentum, hn::Mul(gradient, share));
      put(d, direction, Write::Replace, first + index);
    }
    if constexpr (kAdam) {
      const auto squares = hn::MulAdd(hn::Mul(gradient, square_share), gradient,
                                      hn::Mul(hn::LoadU(d, second + index), beta2));
      put(d, squares, Write::Replace, second + index);
      direction = hn::Div(direction, hn::MulAdd(hn::Sqrt(squares), correction, eps));
    } else if (update.nesterov) {
      direction = hn::MulAdd(direction, momentum, gradient);
    }
    const auto updated = hn::NegMulAdd(direction, step_size, hn::Mul(weight, kept));
    put(d, updated, Write::Replace, reinterpret_cast<T*>(weights[0]) + index);
    for (std::size_t peer = 1; peer < weights.size(); ++peer) {
      put(d, updated, update.to_peers, reinterpret_cast<T*>(weights[peer]) + index);
    }
  }
  return index;
}

template <bool kAdam, typename T>
void update_with(const UpdateCoefficients& update, Copies gradients, Copies weights, T* first,
                 T* second, std::size_t count) {
  std::size_t index = 0;
  if (gradients.size() == 2 && weights.size() == 2) {
    // With a known number of pointers they stay in registers.
    index = update_vectors<kAdam>(Wide<T>(), update, std::array{gradients[0], gradients[1]},
                                  std::array{weights[0], weights[1]}, first, second, 0, count);
  } else {
    index = update_vectors<kAdam>(Wide<T>(), update, gradients, weights, first, second, 0, count);
  }
  if (update.to_peers == Write::Stream) hwy::FlushStream();
  update_vectors<kAdam>(Lane<T>(), update, gradients, weights, first, second, index, count);
}

template <typename T>
void update_as(const UpdateCoefficients& update, Copies gradients, Copies weights, void* first,
               void* second, std::size_t count) {
  (update.adam ? update_with<true, T> : update_with<false, T>)(update, gradients, weights,
                                                               static_cast<T*>(first),
                                                               static_cast<T*>(second), count);
}

bool store_any(Precision precision, const void* source, double scale, Write write, void* target,
               std::size_t count) {
  return (precision == Precision::Single ? store_as<float> : store_as<double>)(source, scale, write,
                                                                               target, count);
}

double square_any(Precision precision, Copies sources, void* target, std::size_t count) {
  return (precision == Precision::Single ? square_as<float> : square_as<double>)(sources, target,
                                                                                 count);
}

void update_any(Precision precision, const UpdateCoefficients& update, Copies gradients,
                Copies weights, void* first, void* second, std::size_t count) {
  (precision == Precision::Single ? update_as<float> : update_as<double>)(update, gradients,
                                                                          weights, first, second,
                                                                          count);
}

// Fletcher's sums, in a number of lanes that does not depend on the target.
std::uint64_t fingerprint_any(const void* data, std::size_t bytes) {
  using Words = std::uint64_t __attribute__((vector_size(32)));
  Words sums{};
  Words by_place{};
  const auto* next = static_cast<const std::byte*>(data);
  for (std::size_t done = 0; done < bytes; done += sizeof(Words)) {
    Words words{};
    if (bytes - done >= sizeof words) {
      std::memcpy(&words, next + done, sizeof words);
    } else {
      std::memcpy(&words, next + done, bytes - done);
    }
    sums += words ^ (words >> 29);  // Or two flipped signs would cancel.
    by_place += sums;
  }
  std::uint64_t hash = 0;
  for (int lane = 0; lane < 4; ++lane) {
    for (const std::uint64_t sum : {sums[lane], by_place[lane]}) {
      hash = ((hash ^ (hash >> 31)) + sum) * 0x9e3779b97f4a7c15;
    }
  }
  return hash;
}

}  // namespace
}  // namespace allstep::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace allstep::detail {

HWY_EXPORT(store_any);
HWY_EXPORT(square_any);
HWY_EXPORT(update_any);
HWY_EXPORT(fingerprint_any);

std::uint64_t fingerprint(const void* data, std::size_t bytes) {
  return HWY_DYNAMIC_DISPATCH(fingerprint_any)(data, bytes);
}

bool store_scaled(Precision precision, const void* source, double scale, Write write, void* target,
                  std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(store_any)(precision, source, scale, write, target, count);
}

double sum_and_square(Precision precision, Copies sources, void* target, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(square_any)(precision, sources, target, count);
}

void apply_update(Precision precision, const UpdateCoefficients& update, Copies gradients,
                  Copies weights, void* first_moment, void* second_moment, std::size_t count) {
#ifdef __SSE__
  // The moments of a weight without gradient decay to subnormal numbers and stay there, which makes
  // the pass three times slower on Intel cores.
  const unsigned mode = _MM_GET_FLUSH_ZERO_MODE();
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#endif
  HWY_DYNAMIC_DISPATCH(update_any)
  (precision, update, gradients, weights, first_moment, second_moment, count);
#ifdef __SSE__
  _MM_SET_FLUSH_ZERO_MODE(mode);
#endif
}

}  // namespace allstep::detail
#endif
