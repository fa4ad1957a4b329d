#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "common/socket.h"
#include "common/wire.h"

namespace allstep::detail {

/// A connection to a StoreServer, or to torch's TCPStore. No request waits for a key, so threads
/// can share it.
class StoreClient {
 public:
  /// Must throw. `silent`: the store has not hung up, but has not answered within the timeout.
  using OnLoss = std::function<void(bool silent)>;

  StoreClient(net::Socket socket, Seconds timeout, OnLoss on_loss);

  /// The first request. False if the store has another secret. torch's asks for none.
  [[nodiscard]] bool unlock(const std::string& secret);
  bool is_open() const;

  /// Returns once the store has the value.
  void set(const std::string& key, const std::string& value);
  bool has(const std::string& key);
  std::optional<std::string> find(const std::string& key);
  /// Sets the key if it has the `expected` value, or if it has none and "" is expected. Returns its
  /// value afterwards, or without one, `expected`.
  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& value);
  std::int64_t add(const std::string& key, std::int64_t addend);
  bool erase(const std::string& key);
  std::int64_t size();

 private:
  /// Sends a request, and takes the first field of its answer. An empty one takes the next field.
  template <typename Answer>
  Answer ask(const std::string& request, Answer (wire::Reader::*read)());

  Seconds timeout_;
  OnLoss on_loss_;
  mutable std::recursive_mutex mutex_;  ///< Held from a request to its answer.
  net::Socket socket_;
};

}  // namespace allstep::detail
