#pragma once

#include <cstddef>
#include <span>

namespace allstep::detail::messages {

/// Copies the first byte of every element to `planes`, then the second of every element, and so on.
/// `width` is an element's size: 1, 2, 4 or 8.
void split_planes(std::span<const std::byte> elements, std::size_t width, std::byte* planes);
/// The reverse.
void join_planes(const std::byte* planes, std::size_t width, std::span<std::byte> elements);

}  // namespace allstep::detail::messages
