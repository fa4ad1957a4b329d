#pragma once

#include <string>

namespace allstep::detail {

/// The key-value store through which the ranks of one group find each other.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;

  /// Waits for a key that rank `writer` sets. Throws a PeerError naming it at the store's deadline.
  virtual std::string get(const std::string& key, int writer) = 0;
};

}  // namespace allstep::detail
