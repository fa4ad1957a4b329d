#include "runtime/bootstrap/roster.h"

#include <allstep/error.h>

#include <algorithm>
#include <map>

#include "collectives/setup_error.h"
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
    members_.push_back({in.text(), in.text(), in.text(), in.text(), in.text(), in.text(),
                        store.id_of(static_cast<int>(members_.size()))});
  }
  if (!problem.empty()) throw SetupError(problem);
  for (const RosterEntry& member : members_) {
    if (member.problem.empty()) continue;
    throw PeerError(member.id,
                    concat("rank ", member.id, " on ", member.host_name, ": ", member.problem));
  }
  require_agreement(&RosterEntry::backend, "backend");
  require_agreement(&RosterEntry::device, "device");
}

void Roster::require_agreement(std::string RosterEntry::* choice, const std::string& what) const {
  const RosterEntry& first = members_[0];
  for (const RosterEntry& member : members_) {
    if (member.*choice == first.*choice) continue;
    throw SetupError(concat("the ranks differ in their ", what, ": rank ", first.id, " on ",
                            first.host_name, " has ", first.*choice, ", rank ", member.id, " on ",
                            member.host_name, " has ", member.*choice, "; name the same ", what,
                            " for all"));
  }
}

Roster Roster::subset(const std::vector<int>& ids) const {
  std::map<int, const RosterEntry*> unused;
  for (const RosterEntry& member : members_) unused[member.id] = &member;
  const int own_id = members_[rank_].id;
  Roster part = *this;
  part.rank_ = static_cast<int>(std::ranges::find(ids, own_id) - ids.begin());
  part.members_.clear();
  for (const int id : ids) {
    if (const auto entry = unused.extract(id)) part.members_.push_back(*entry.mapped());
  }
  if (part.size() != std::ssize(ids) || part.rank_ == part.size()) {
    throw Error(
        concat("rank ", own_id, " of ", size(), " cannot be in a group of ", name_ranks(ids)));
  }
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
