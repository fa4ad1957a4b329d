// Groups and connections that are made after start-up.

#include <allstep/group.h>

#include <exception>
#include <limits>
#include <utility>

#include "common/status_channel.h"
#include "common/text.h"
#include "runtime/group/group_state.h"

namespace allstep {
namespace detail {
namespace {

Connection connect_again(const Connection& old, const std::string& name, int generation,
                         const std::vector<int>& ids) {
  if (!old.connector)
    throw Error(
        "this group was not made by from_environment(), so it has no store through which to meet "
        "again");
  Connection fresh = old.connector->connect(concat(name, "generation-", generation, '/'), ids);
  fresh.name = name;
  fresh.generation = generation;
  return fresh;
}

/// Collective. The ids of the ranks that give this colour.
std::vector<int> ids_with_color(GroupState& group, std::optional<int> color, const Call& call) {
  constexpr std::int64_t kNone = std::numeric_limits<std::int64_t>::min();
  std::vector<std::int64_t> colors(group.host().size(), kNone);
  if (color) colors[group.host().rank()] = *color;
  colors = group.reduce(std::move(colors), ReduceOp::Max, call);
  std::vector<int> ids;
  for (int rank = 0; rank < std::ssize(colors); ++rank) {
    if (colors[rank] == color) ids.push_back(group.id_of(rank));
  }
  return ids;
}

/// Collective. Either all ranks have their sub-groups, or all throw. It also keeps a rank that
/// serves the store from leaving before the others are through.
void agree_on_success(GroupState& group, const std::exception_ptr& failure, const Call& call) {
  const int size = group.host().size();
  std::int64_t first = failure ? group.host().rank() : size;
  try {
    first = group.reduce<std::int64_t>({first}, ReduceOp::Min, call)[0];
  } catch (const Error&) {
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
  if (first == size) return;
  const int id = group.id_of(static_cast<int>(first));
  throw PeerError(id, concat("rank ", id, " could not form its sub-group at ", call.place()));
}

}  // namespace

void GroupState::reconnect(const std::vector<int>& ids) {
  Connection fresh = connect_again(connection, connection.name, connection.generation + 1, ids);
  // An assignment would end the old one's members in the wrong order.
  std::swap(connection, fresh);
  set_interrupt_check(interrupt_check);
  samplers.follow(host().members());
  StatusChannel().recovered();
}

}  // namespace detail

Group::Group(detail::Connection connection, const Group& parent)
    : state_(std::make_shared<detail::GroupState>(std::move(connection), parent.state())) {}

std::optional<Group> Group::split(std::optional<int> color, const Call& call) const {
  state_->refuse_capture(call);
  const Call labelled = call.as(call.label.empty() ? "split" : "split " + call.label);
  const std::vector<int> ids = detail::ids_with_color(*state_, color, labelled);
  detail::Connection& whole = state_->connection;
  const std::string name = detail::concat(whole.name, "generation-", whole.generation, "/split-",
                                          ++whole.splits_made, '/');
  std::optional<Group> part;
  std::exception_ptr failure;
  try {
    if (color) part = Group(detail::connect_again(whole, name, 0, ids), *this);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  detail::agree_on_success(*state_, failure, labelled);
  return part;
}

}  // namespace allstep
