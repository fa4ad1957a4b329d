#pragma once

#include <cstdint>
#include <string>

#include "common/hmac.h"

// A part of c10d::TCPStore's protocol, so that one client can meet at torch's store and at ours.
// Ours adds a lock: it serves a client only after that has signed a challenge with the job's
// secret.
//
// The class's own client is as quick as ours when the store is up (3 ms on loopback). But if it is
// early, it gets in 0.2 to 0.6 s after the store has opened, where ours takes 0.02 s. Nor can it
// reach a Unix socket, so it could only be a second client beside ours.
namespace allstep::detail::store_protocol {

enum class Query : std::uint8_t {
  Validate = 0,    ///< kMagic.
  Set = 1,         ///< Key and value.
  CompareSet = 2,  ///< Key, expected value ("" for none) and new value. The answer is the value.
  Get = 3,         ///< Key, which must exist. The answer is its value.
  Add = 4,         ///< Key and a 64-bit number. The answer is the sum.
  Check = 5,       ///< A 64-bit count and that many keys. The answer is a Presence.
  Count = 7,       ///< The answer is the 64-bit number of keys.
  Delete = 8,      ///< Key. The answer is 1 if it existed, else 0, in 64 bits.
  Unlock = 128,    ///< The signed challenge. The answer is Ready, or Locked before a hang-up.
};

/// Locked answers a Check before Unlock, and a challenge follows it.
enum class Presence : std::uint8_t { Ready = 0, NotReady = 1, Locked = 128 };

inline constexpr std::uint32_t kMagic = 0x3C85F7CE;

inline std::string sign(const std::string& secret, const std::string& challenge) {
  return hmac(secret, "store" + challenge);
}

}  // namespace allstep::detail::store_protocol
