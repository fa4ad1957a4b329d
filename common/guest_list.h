#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/wire.h"

namespace allstep::detail {

/// Admits each rank to one port once, on a ticket that only a holder of the port's key can make.
///
/// A key is the job's secret and a token that is new for the port. So a ticket needs no answer from
/// the port, does not give the secret away, and is worthless once it has been used.
class GuestList {
 public:
  GuestList(std::string key, int size) : key_(std::move(key)), admitted_(size) {}

  static std::string ticket(const std::string& key, int rank);

  /// Reads a ticket, and returns its rank if that may come in. An incomplete ticket leaves `in` not
  /// ok().
  std::optional<int> admit(wire::Reader& in);

 private:
  std::string key_;
  std::vector<bool> admitted_;
};

}  // namespace allstep::detail
