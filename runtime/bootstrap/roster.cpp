#include "runtime/bootstrap/roster.h"

#include <allstep/error.h>

#include <algorithm>

#include "collectives/store_gather.h"
#include "common/text.h"
#include "common/wire.h"

namespace allstep::detail {

Roster::Roster(Store& store, int rank, int size, const std::string& backend,
               const std::string& device, const std::string& problem)
    : rank_(rank) {
  const std::string own =
      wire::pack(host_name(), host_identity(), machine_identity(), backend, device, problem);
  for (const std::string& bytes : exchange_values(store, rank, size, "roster", own)) {
    wire::Reader in(bytes);
    members_.push_back({in.text(), in.text(), in.text(), in.text(), in.text(), in.text()});
  }
  if (!problem.empty()) throw Error(problem);
  for (int peer = 0; peer < size; ++peer) {
    const Member& member = members_[peer];
    if (member.problem.empty()) continue;
    throw PeerError(peer, concat("rank ", peer, " on ", member.host_name, ": ", member.problem));
  }
  require_agreement(&Member::backend, "backend");
  require_agreement(&Member::device, "device");
}

void Roster::require_agreement(std::string Member::* choice, const std::string& what) const {
  const Member& first = members_[0];
  for (int peer = 1; peer < std::ssize(members_); ++peer) {
    const Member& member = members_[peer];
    if (member.*choice == first.*choice) continue;
    throw Error(concat("the ranks differ in their ", what, ": rank 0 on ", first.host_name, " has ",
                       first.*choice, ", rank ", peer, " on ", member.host_name, " has ",
                       member.*choice, "; name the same ", what, " for all"));
  }
}

int Roster::local_rank() const {
  return static_cast<int>(std::ranges::count(members_.begin(), members_.begin() + rank_,
                                             members_[rank_].host, &Member::host));
}

int Roster::local_size() const {
  return static_cast<int>(std::ranges::count(members_, members_[rank_].host, &Member::host));
}

std::string Roster::host_slots() const {
  std::vector<std::string> slots;
  for (auto member = members_.begin(); member != members_.end(); ++member) {
    if (std::ranges::find(members_, member->host, &Member::host) != member) continue;
    slots.push_back(
        concat(member->host_name, ':', std::ranges::count(members_, member->host, &Member::host)));
  }
  return join(slots, ",");
}

CoreShare Roster::share(Store& store, const Cores& cores) const {
  const int size = static_cast<int>(members_.size());
  const auto lists = exchange_values(store, rank_, size, "cores", join(cores, ","));
  std::vector<Cores> neighbours;
  int index = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (members_[peer].machine != members_[rank_].machine) continue;
    index += peer < rank_;
    neighbours.push_back(parse_core_list(lists[peer]));
  }
  return share_cores(neighbours, index);
}

}  // namespace allstep::detail
