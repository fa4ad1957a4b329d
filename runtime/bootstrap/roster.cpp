#include "runtime/bootstrap/roster.h"

#include <allstep/error.h>

#include <algorithm>
#include <set>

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
    const RosterEntry& member = members_[peer];
    if (member.problem.empty()) continue;
    throw PeerError(peer, concat("rank ", peer, " on ", member.host_name, ": ", member.problem));
  }
  require_agreement(&RosterEntry::backend, "backend");
  require_agreement(&RosterEntry::device, "device");
}

void Roster::require_agreement(std::string RosterEntry::* choice, const std::string& what) const {
  const RosterEntry& first = members_[0];
  for (int peer = 1; peer < std::ssize(members_); ++peer) {
    const RosterEntry& member = members_[peer];
    if (member.*choice == first.*choice) continue;
    throw Error(concat("the ranks differ in their ", what, ": rank 0 on ", first.host_name, " has ",
                       first.*choice, ", rank ", peer, " on ", member.host_name, " has ",
                       member.*choice, "; name the same ", what, " for all"));
  }
}

Roster Roster::subset(const std::vector<int>& ids) const {
  const auto is_valid = [&](int id) { return id >= 0 && id < size(); };
  const auto own = std::ranges::find(ids, rank_);
  if (own == ids.end() || !std::ranges::all_of(ids, is_valid) ||
      std::set(ids.begin(), ids.end()).size() != ids.size()) {
    throw Error(
        concat("rank ", rank_, " of ", size(), " cannot be in a group of ", name_ranks(ids)));
  }
  Roster part = *this;
  part.rank_ = static_cast<int>(own - ids.begin());
  part.members_.clear();
  for (const int id : ids) part.members_.push_back(members_[id]);
  return part;
}

int Roster::local_rank() const {
  return static_cast<int>(std::ranges::count(members_.begin(), members_.begin() + rank_,
                                             members_[rank_].host, &RosterEntry::host));
}

int Roster::local_size() const {
  return static_cast<int>(std::ranges::count(members_, members_[rank_].host, &RosterEntry::host));
}

std::string Roster::host_slots() const {
  std::vector<std::string> slots;
  for (auto member = members_.begin(); member != members_.end(); ++member) {
    if (std::ranges::find(members_, member->host, &RosterEntry::host) != member) continue;
    slots.push_back(concat(member->host_name, ':',
                           std::ranges::count(members_, member->host, &RosterEntry::host)));
  }
  return join(slots, ",");
}

CoreShare Roster::share(Store& store, const Cpus& cores) const {
  const auto lists = exchange_values(store, rank_, size(), "cores", join(cores, ","));
  std::vector<Cpus> neighbours;
  int index = 0;
  for (int peer = 0; peer < size(); ++peer) {
    if (members_[peer].machine != members_[rank_].machine) continue;
    index += peer < rank_;
    neighbours.push_back(parse_cpu_list(lists[peer]));
  }
  return share_cores(neighbours, index);
}

}  // namespace allstep::detail
