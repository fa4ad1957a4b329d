#include "collectives/reduce.h"

#include <array>

#include "common/prefetch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/reduce.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace allstep::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Sources = std::span<const std::byte* const>;
using Targets = std::span<std::byte* const>;

// A format says how elements are stored, and in which lane type they are combined.
template <typename T>
struct Plain {
  using Stored = T;
  using Lane = T;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const T* from) {
    return hn::LoadU(d, from);
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, T* to) {
    hn::StoreU(value, d, to);
  }
};

// Highway's own conversions truncate on some targets, so the half types round by hand: to nearest,
// ties to even.
template <class Bits>
struct Half {
  using Stored = std::uint16_t;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const hn::RebindToSigned<D> di;
    return Bits::widen(d, di, hn::PromoteTo(di, hn::LoadU(hn::Rebind<Stored, D>(), from)));
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, Stored* to) {
    const hn::RebindToSigned<D> di;
    const hn::Rebind<Stored, D> narrow;
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(di, value)), hn::Set(di, 0x8000));
    const auto magnitude = Bits::round(d, di, hn::BitCast(di, hn::Abs(value)));
    hn::StoreU(hn::DemoteTo(narrow, hn::Or(sign, magnitude)), narrow, to);
  }
};

constexpr std::int32_t kInfinityBits = 0x7f800000;

template <int kDropped, class DI>
HWY_INLINE hn::Vec<DI> drop_bits(DI di, hn::Vec<DI> bits) {
  const auto odd = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(di, 1));
  const auto half = hn::Add(hn::Set(di, (1 << (kDropped - 1)) - 1), odd);
  return hn::ShiftRight<kDropped>(hn::Add(bits, half));
}

struct BFloat16Bits {
  template <class D, class DI>
  static HWY_INLINE hn::Vec<D> widen(D d, DI /*di*/, hn::Vec<DI> bits) {
    return hn::BitCast(d, hn::ShiftLeft<16>(bits));
  }
  template <class D, class DI>
  static HWY_INLINE hn::Vec<DI> round(D /*d*/, DI di, hn::Vec<DI> bits) {
    const auto infinity = hn::Set(di, kInfinityBits);
    return hn::IfThenElse(hn::Gt(bits, infinity), hn::Set(di, 0x7fc0),
                          drop_bits<16>(di, hn::Min(bits, infinity)));
  }
};

struct Float16Bits {
  static constexpr std::int32_t kBias = (127 - 15) << 23;
  static constexpr std::int32_t kSmallestNormal = (127 - 14) << 23;
  static constexpr std::int32_t kOverflow = (127 + 16) << 23;

  template <class D, class DI>
  static HWY_INLINE hn::Vec<D> widen(D d, DI di, hn::Vec<DI> bits) {
    const auto magnitude = hn::And(bits, hn::Set(di, 0x7fff));
    const auto shifted = hn::ShiftLeft<13>(magnitude);
    const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F));
    auto wide = hn::Add(shifted, hn::Set(di, kBias));
    wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x400)), hn::BitCast(di, subnormal), wide);
    wide = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, 0x7bff)),
                          hn::Or(shifted, hn::Set(di, kInfinityBits)), wide);
    return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
  }
  template <class D, class DI>
  static HWY_INLINE hn::Vec<DI> round(D d, DI di, hn::Vec<DI> bits) {
    // Next to 0.5 a float's last bit is worth 2^-24, which is the subnormals' step.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, bits), half)), hn::BitCast(di, half));
    const auto capped = hn::Min(bits, hn::Set(di, kOverflow));
    auto narrow = drop_bits<13>(di, hn::Sub(capped, hn::Set(di, kBias)));
    narrow = hn::IfThenElse(hn::Lt(bits, hn::Set(di, kSmallestNormal)), subnormal, narrow);
    return hn::IfThenElse(hn::Gt(bits, hn::Set(di, kInfinityBits)), hn::Set(di, 0x7e00), narrow);
  }
};

template <ReduceOp kOp, class V>
HWY_INLINE V combine(V so_far, V next) {
  if constexpr (kOp == ReduceOp::Sum) {
    return hn::Add(so_far, next);
  } else if constexpr (hwy::IsFloat<hn::TFromV<V>>()) {
    const auto better = kOp == ReduceOp::Min ? hn::Lt(next, so_far) : hn::Gt(next, so_far);
    return hn::IfThenElse(hn::Or(better, hn::IsNaN(next)), next, so_far);
  } else {
    return kOp == ReduceOp::Min ? hn::Min(so_far, next) : hn::Max(so_far, next);
  }
}

/// Reduces whole vectors from `index` on, and returns where it stopped.
template <class Format, ReduceOp kOp, class D, class SourceList, class TargetList>
HWY_INLINE std::size_t reduce_vectors(D d, SourceList sources, TargetList targets,
                                      std::size_t index, std::size_t count) {
  using Stored = typename Format::Stored;
  constexpr std::size_t kAhead = kPrefetchBytes / sizeof(Stored);
  for (; index + hn::Lanes(d) <= count; index += hn::Lanes(d)) {
    auto result = Format::load(d, reinterpret_cast<const Stored*>(sources[0]) + index);
    for (std::size_t source = 1; source < sources.size(); ++source) {
      const auto* from = reinterpret_cast<const Stored*>(sources[source]) + index;
      result = combine<kOp>(result, Format::load(d, from));
    }
    for (std::byte* target : targets) {
      Format::store(d, result, reinterpret_cast<Stored*>(target) + index);
      // What lies past the end is another rank's to write.
      if (index + kAhead < count)
        prefetch_to_write(reinterpret_cast<Stored*>(target) + index + kAhead);
    }
  }
  return index;
}

template <class Format, ReduceOp kOp>
void reduce_with(Sources sources, Targets targets, std::size_t count) {
  const hn::ScalableTag<typename Format::Lane> wide;
  std::size_t index = 0;
  if (kOp == ReduceOp::Sum && sources.size() == 2 && targets.size() == 2) {
    // With a known number of pointers they stay in registers.
    index = reduce_vectors<Format, kOp>(wide, std::array{sources[0], sources[1]},
                                        std::array{targets[0], targets[1]}, 0, count);
  } else {
    index = reduce_vectors<Format, kOp>(wide, sources, targets, 0, count);
  }
  reduce_vectors<Format, kOp>(hn::CappedTag<typename Format::Lane, 1>(), sources, targets, index,
                              count);
}

template <class Format>
void reduce_as(ReduceOp op, Sources sources, Targets targets, std::size_t count) {
  switch (op) {
    case ReduceOp::Sum:
      return reduce_with<Format, ReduceOp::Sum>(sources, targets, count);
    case ReduceOp::Min:
      return reduce_with<Format, ReduceOp::Min>(sources, targets, count);
    case ReduceOp::Max:
      return reduce_with<Format, ReduceOp::Max>(sources, targets, count);
  }
}

void reduce_any(DataType type, ReduceOp op, Sources sources, Targets targets, std::size_t count) {
  switch (type) {
    case DataType::Float32:
      return reduce_as<Plain<float>>(op, sources, targets, count);
    case DataType::Float64:
      return reduce_as<Plain<double>>(op, sources, targets, count);
    case DataType::Float16:
      return reduce_as<Half<Float16Bits>>(op, sources, targets, count);
    case DataType::BFloat16:
      return reduce_as<Half<BFloat16Bits>>(op, sources, targets, count);
    case DataType::Int8:
      return reduce_as<Plain<std::int8_t>>(op, sources, targets, count);
    case DataType::UInt8:
      return reduce_as<Plain<std::uint8_t>>(op, sources, targets, count);
    case DataType::Int32:
      return reduce_as<Plain<std::int32_t>>(op, sources, targets, count);
    case DataType::Int64:
      return reduce_as<Plain<std::int64_t>>(op, sources, targets, count);
  }
}

}  // namespace
}  // namespace allstep::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace allstep::detail {

HWY_EXPORT(reduce_any);

void reduce(DataType type, ReduceOp op, std::span<const std::byte* const> sources,
            std::span<std::byte* const> targets, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(reduce_any)(type, op, sources, targets, count);
}

}  // namespace allstep::detail
#endif
