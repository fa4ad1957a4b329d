// Group::split(), which makes groups after start-up.

#include <allstep/group.h>

#include <exception>
#include <limits>
#include <utility>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/objects/run_on_all.h"

namespace allstep {
namespace detail {
namespace {

Connection connect_sub_group(const Connection& whole, const std::string& name,
                             const std::vector<int>& ids) {
  if (!whole.connector) {
    throw Error(
        "this group was not made by from_environment(), so it has no store through which to meet "
        "again");
  }
  Connection part = whole.connector->connect(name + "generation-0/", ids);
  part.name = name;
  return part;
}

/// Collective. The ids of the ranks that give this colour.
std::vector<int> ids_with_color(Comm& group, std::optional<int> color, const Call& call) {
  constexpr std::int64_t kNone = std::numeric_limits<std::int64_t>::min();
  std::vector<std::int64_t> colors(group.host().size(), kNone);
  if (color) colors[group.host().rank()] = *color;
  colors = group.reduce(std::move(colors), ReduceOp::Max, call);
  std::vector<int> ids;
  for (int rank = 0; rank < std::ssize(colors); ++rank) {
    if (colors[rank] == color) ids.push_back(group.global_rank(rank));
  }
  return ids;
}

}  // namespace

}  // namespace detail

Group::Group(detail::Connection connection, const Group& parent)
    : state_(std::make_shared<detail::Comm>(std::move(connection), parent.state())) {}

std::optional<Group> Group::split(std::optional<int> color, const Call& call) const {
  state_->refuse_capture(call);
  const Call labelled = call.as(call.label.empty() ? "split" : "split " + call.label);
  const std::vector<int> ids = detail::ids_with_color(*state_, color, labelled);
  detail::Connection& whole = state_->connection;
  const std::string name = detail::concat(whole.name, "generation-", whole.generation, "/split-",
                                          ++whole.splits_made, '/');
  std::optional<Group> part;
  // Agreeing also keeps a rank that serves the store from leaving before the others are through.
  const auto failure = detail::try_on_all(*this, labelled, [&] {
    if (color) part = Group(detail::connect_sub_group(whole, name, ids), *this);
  });
  if (!failure) return part;
  throw PeerError(failure->global_rank,
                  detail::concat("rank ", failure->global_rank, " could not form its sub-group at ",
                                 call.place()));
}

}  // namespace allstep
