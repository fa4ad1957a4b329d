#include "common/guest_list.h"

#include "common/hmac.h"

namespace allstep::detail {
namespace {

std::string sign_rank(const std::string& key, int rank) {
  return hmac(key, wire::pack("rank", rank));
}

}  // namespace

std::string GuestList::ticket(const std::string& key, int rank) {
  return wire::pack(rank, sign_rank(key, rank));
}

std::optional<int> GuestList::admit(wire::Reader& in) {
  const int rank = in.number<int>();
  if (!same_digest(in.view(), sign_rank(key_, rank))) return std::nullopt;
  if (rank < 0 || rank >= std::ssize(admitted_) || admitted_[rank]) return std::nullopt;
  admitted_[rank] = true;
  return rank;
}

}  // namespace allstep::detail
