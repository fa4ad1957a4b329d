#include "kernels.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels.cpp"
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

template <class D>
HWY_INLINE hn::Vec<D> constant(D d, double value) {
  return hn::Set(d, static_cast<hn::TFromD<D>>(value));
}

template <class D, class List>
HWY_INLINE hn::Vec<D> sum_at(D d, const List& copies, std::size_t index) {
  using T = hn::TFromD<D>;
  auto sum = hn::LoadU(d, reinterpret_cast<const T*>(copies[0]) + index);
  for (std::size_t copy = 1; copy < copies.size(); ++copy) {
    sum = hn::Add(sum, hn::LoadU(d, reinterpret_cast<const T*>(copies[copy]) + index));
  }
  return sum;
}

template <class D, typename T = hn::TFromD<D>>
HWY_INLINE bool store_vectors(D d, const T* source, double scale, bool add, T* target,
                              std::size_t& index, std::size_t count) {
  const auto factor = constant(d, scale);
  auto marks = hn::Zero(d);
  std::size_t at = index;
  for (; at + hn::Lanes(d) <= count; at += hn::Lanes(d)) {
    auto value = hn::Mul(hn::LoadU(d, source + at), factor);
    if (add) value = hn::Add(value, hn::LoadU(d, target + at));
    hn::StoreU(value, d, target + at);
    marks = hn::Or(marks, hn::Mul(value, hn::Zero(d)));  // NaN unless the value is finite.
  }
  index = at;
  return hn::AllFalse(d, hn::IsNaN(marks));
}

template <typename T>
bool store_as(const void* from, double scale, bool add, void* to, std::size_t count) {
  const auto* source = static_cast<const T*>(from);
  auto* target = static_cast<T*>(to);
  std::size_t index = 0;
  const bool finite = store_vectors(Wide<T>(), source, scale, add, target, index, count);
  return store_vectors(Lane<T>(), source, scale, add, target, index, count) && finite;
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
HWY_INLINE std::size_t update_vectors(D d, const Update update, const List gradients,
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
      hn::StoreU(direction, d, first + index);
    }
    if constexpr (kAdam) {
      const auto squares = hn::MulAdd(hn::Mul(gradient, square_share), gradient,
                                      hn::Mul(hn::LoadU(d, second + index), beta2));
      hn::StoreU(squares, d, second + index);
      direction = hn::Div(direction, hn::MulAdd(hn::Sqrt(squares), correction, eps));
    } else if (update.nesterov) {
      direction = hn::MulAdd(direction, momentum, gradient);
    }
    const auto updated = hn::NegMulAdd(direction, step_size, hn::Mul(weight, kept));
    for (std::byte* copy : weights) hn::StoreU(updated, d, reinterpret_cast<T*>(copy) + index);
  }
  return index;
}

template <bool kAdam, typename T>
void update_with(const Update& update, Copies gradients, Copies weights, T* first, T* second,
                 std::size_t count) {
  const std::size_t index =
      update_vectors<kAdam>(Wide<T>(), update, gradients, weights, first, second, 0, count);
  update_vectors<kAdam>(Lane<T>(), update, gradients, weights, first, second, index, count);
}

template <typename T>
void update_as(const Update& update, Copies gradients, Copies weights, void* first, void* second,
               std::size_t count) {
  (update.adam ? update_with<true, T> : update_with<false, T>)(update, gradients, weights,
                                                               static_cast<T*>(first),
                                                               static_cast<T*>(second), count);
}

bool store_any(Precision precision, const void* source, double scale, bool add, void* target,
               std::size_t count) {
  return (precision == Precision::Single ? store_as<float> : store_as<double>)(source, scale, add,
                                                                               target, count);
}

double square_any(Precision precision, Copies sources, void* target, std::size_t count) {
  return (precision == Precision::Single ? square_as<float> : square_as<double>)(sources, target,
                                                                                 count);
}

void update_any(Precision precision, const Update& update, Copies gradients, Copies weights,
                void* first, void* second, std::size_t count) {
  (precision == Precision::Single ? update_as<float> : update_as<double>)(update, gradients,
                                                                          weights, first, second,
                                                                          count);
}

}  // namespace
}  // namespace allstep::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace allstep::detail {

HWY_EXPORT(store_any);
HWY_EXPORT(square_any);
HWY_EXPORT(update_any);

bool store_scaled(Precision precision, const void* source, double scale, bool add, void* target,
                  std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(store_any)(precision, source, scale, add, target, count);
}

double sum_and_square(Precision precision, Copies sources, void* target, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(square_any)(precision, sources, target, count);
}

void apply_update(Precision precision, const Update& update, Copies gradients, Copies weights,
                  void* first_moment, void* second_moment, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(update_any)
  (precision, update, gradients, weights, first_moment, second_moment, count);
}

}  // namespace allstep::detail
#endif
