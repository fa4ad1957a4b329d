#include "runtime/group/membership.h"

#include "common/status_channel.h"
#include "runtime/group/group_state.h"

namespace allstep::detail {

bool GroupState::is_joining() const { return is_elastic() && connection.membership->is_joining(); }

void GroupState::caught_up() const {
  if (is_elastic()) connection.membership->caught_up();
}

bool GroupState::joiner_waits() const {
  return is_elastic() && connection.membership->joiner_waits();
}

Regrouped GroupState::regroup(const std::exception_ptr& failure) {
  if (!is_elastic()) {
    if (failure) std::rethrow_exception(failure);
    throw Error("only the whole group of a job with --min-ranks can change its ranks");
  }
  const std::shared_ptr<Membership> membership = connection.membership;
  Regrouped result = membership->regroup(connection, failure, interrupt_check);
  set_interrupt_check(interrupt_check);
  samplers.follow(host().members());
  has_blamed = false;
  StatusChannel().recovered();
  return result;
}

}  // namespace allstep::detail
