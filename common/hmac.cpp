#include "common/hmac.h"

#include <nettle/hmac.h>
#include <nettle/memops.h>
#include <nettle/version.h>

#include <array>
#include <cstdint>

namespace allstep::detail {

std::string hmac(std::string_view key, std::string_view text) {
  hmac_sha256_ctx context;
  hmac_sha256_set_key(&context, key.size(), reinterpret_cast<const std::uint8_t*>(key.data()));
  hmac_sha256_update(&context, text.size(), reinterpret_cast<const std::uint8_t*>(text.data()));
  std::array<std::uint8_t, SHA256_DIGEST_SIZE> digest{};
#if NETTLE_VERSION_MAJOR >= 4
  hmac_sha256_digest(&context, digest.data());
#else
  hmac_sha256_digest(&context, digest.size(), digest.data());
#endif
  return {digest.begin(), digest.end()};
}

bool same_digest(std::string_view one, std::string_view other) {
  return one.size() == other.size() && memeql_sec(one.data(), other.data(), one.size()) != 0;
}

}  // namespace allstep::detail
