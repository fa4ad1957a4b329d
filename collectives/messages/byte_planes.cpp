#include "collectives/messages/byte_planes.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/messages/byte_planes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace allstep::detail::messages::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

static_assert(std::endian::native == std::endian::little, "a vector's low bytes must come first");

template <typename Element>
void split_as(const std::uint8_t* elements, std::size_t count, std::uint8_t* planes) {
  const hn::ScalableTag<Element> wide;
  const hn::Rebind<std::uint8_t, decltype(wide)> narrow;
  std::size_t index = 0;
  for (; index + hn::Lanes(wide) <= count; index += hn::Lanes(wide)) {
    auto rest = hn::LoadU(wide, reinterpret_cast<const Element*>(elements) + index);
    HWY_UNROLL(8)
    for (std::size_t plane = 0; plane < sizeof(Element); ++plane) {
      hn::StoreU(hn::TruncateTo(narrow, rest), narrow, planes + plane * count + index);
      rest = hn::ShiftRight<8>(rest);
    }
  }
  for (std::size_t byte = index * sizeof(Element); byte < count * sizeof(Element); ++byte) {
    planes[byte % sizeof(Element) * count + byte / sizeof(Element)] = elements[byte];
  }
}

/// One byte for each lane.
template <class D>
HWY_INLINE hn::Vec<D> load_widened(D wide, const std::uint8_t* plane) {
  if constexpr (sizeof(hn::TFromD<D>) == 8) {
    return hn::PromoteTo(wide, load_widened(hn::Rebind<std::uint32_t, D>(), plane));
  } else {
    return hn::PromoteTo(wide, hn::LoadU(hn::Rebind<std::uint8_t, D>(), plane));
  }
}

template <typename Element>
void join_as(const std::uint8_t* planes, std::size_t count, std::uint8_t* elements) {
  const hn::ScalableTag<Element> wide;
  std::size_t index = 0;
  for (; index + hn::Lanes(wide) <= count; index += hn::Lanes(wide)) {
    auto joined = hn::Zero(wide);
    HWY_UNROLL(8)
    for (std::size_t done = 0; done < sizeof(Element); ++done) {
      const std::uint8_t* plane = planes + (sizeof(Element) - 1 - done) * count;
      joined = hn::Or(hn::ShiftLeft<8>(joined), load_widened(wide, plane + index));
    }
    hn::StoreU(joined, wide, reinterpret_cast<Element*>(elements) + index);
  }
  for (std::size_t byte = index * sizeof(Element); byte < count * sizeof(Element); ++byte) {
    elements[byte] = planes[byte % sizeof(Element) * count + byte / sizeof(Element)];
  }
}

void split_any(const std::uint8_t* from, std::size_t bytes, std::size_t width, std::uint8_t* to) {
  if (width == 1) std::copy_n(from, bytes, to);
  if (width == 2) split_as<std::uint16_t>(from, bytes / width, to);
  if (width == 4) split_as<std::uint32_t>(from, bytes / width, to);
  if (width == 8) split_as<std::uint64_t>(from, bytes / width, to);
}

void join_any(const std::uint8_t* from, std::size_t bytes, std::size_t width, std::uint8_t* to) {
  if (width == 1) std::copy_n(from, bytes, to);
  if (width == 2) join_as<std::uint16_t>(from, bytes / width, to);
  if (width == 4) join_as<std::uint32_t>(from, bytes / width, to);
  if (width == 8) join_as<std::uint64_t>(from, bytes / width, to);
}

}  // namespace
}  // namespace allstep::detail::messages::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace allstep::detail::messages {

HWY_EXPORT(split_any);
HWY_EXPORT(join_any);

void split_planes(std::span<const std::byte> elements, std::size_t width, std::byte* planes) {
  const auto split = HWY_DYNAMIC_DISPATCH(split_any);
  split(reinterpret_cast<const std::uint8_t*>(elements.data()), elements.size(), width,
        reinterpret_cast<std::uint8_t*>(planes));
}

void join_planes(const std::byte* planes, std::size_t width, std::span<std::byte> elements) {
  const auto join = HWY_DYNAMIC_DISPATCH(join_any);
  join(reinterpret_cast<const std::uint8_t*>(planes), elements.size(), width,
       reinterpret_cast<std::uint8_t*>(elements.data()));
}

}  // namespace allstep::detail::messages
#endif
