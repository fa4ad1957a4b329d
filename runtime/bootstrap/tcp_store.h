#pragma once

#include <memory>
#include <optional>
#include <string>

#include "collectives/store.h"
#include "common/seconds.h"
#include "runtime/bootstrap/environment.h"

namespace allstep::detail {

/// A job's store, reached over a socket. Any thread may use it.
class RemoteStore : public Store {
 public:
  /// Until this is called, a rank that serves the store waits for the others when it drops it, so
  /// that they learn why start-up failed. From then on it serves them for as long as it lives.
  virtual void finish_start_up() = 0;

  /// Does not wait for the key.
  virtual std::optional<std::string> try_get(const std::string& key) = 0;

  virtual void set_abort_signal(std::shared_ptr<const AbortSignal> abort_signal) = 0;
};

/// Collective. Meets the other ranks at the store that the launcher or else rank 0 serves. The
/// result holds no key of any earlier group or attempt. Under --min-ranks it waits for no other
/// rank.
std::unique_ptr<RemoteStore> meet_at_master(const Environment& environment, Seconds timeout);

}  // namespace allstep::detail
