#pragma once

#include <cstdint>

// The four requests of c10d::TCPStore's protocol that a rendezvous needs.
//
// The class's own client is as quick as ours when the store is up (3 ms on loopback). But if it is
// early, it gets in 0.2 to 0.6 s after the store has opened, where ours takes 0.02 s. Nor can it
// reach a Unix socket, so it could only be a second client beside ours.
namespace allstep::detail::store_protocol {

enum class Query : std::uint8_t {
  Validate = 0,  ///< kMagic.
  Set = 1,       ///< Key and value.
  Get = 3,       ///< Key, which must exist. The answer is its value.
  Check = 5,     ///< A 64-bit count and that many keys. The answer is a Presence.
};

enum class Presence : std::uint8_t { Ready = 0, NotReady = 1 };

inline constexpr std::uint32_t kMagic = 0x3C85F7CE;

}  // namespace allstep::detail::store_protocol
