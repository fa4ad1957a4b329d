#pragma once

#include <cstdint>

// The four requests of c10d::TCPStore's protocol that a rendezvous needs.
//
// The class itself asks DNS for the name of each address, loopback included, warns when it gets
// none, and backs off for half a second if it is early. Restarts cannot afford that.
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
