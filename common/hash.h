#pragma once

#include <cstdint>
#include <string_view>

namespace allstep::detail {

/// FNV-1a. Unlike std::hash it is the same in every process and release.
constexpr std::uint64_t stable_hash(std::string_view text,
                                    std::uint64_t hash = 0xcbf29ce484222325) {
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  return hash;
}

/// Folds a number into a hash, with SplitMix64's finaliser.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ (hash >> 29)) * 0x9e3779b97f4a7c15 + value + 1;
  hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ (hash >> 27)) * 0x94d049bb133111eb;
  return hash ^ (hash >> 31);
}

}  // namespace allstep::detail
