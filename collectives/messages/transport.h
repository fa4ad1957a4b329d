#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "collectives/communicator.h"

namespace allstep::detail::messages {

/// A transport could not do what it was asked. The text says what, and why.
class TransportError : public Error {
 public:
  using Error::Error;
};

/// Messages between pairs of ranks. No call waits for a peer, and data moves only during calls.
///
/// Messages from one rank to another meet their receives in order, and only if the tags are equal.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual const Members& members() const = 0;

  virtual void send(int peer, std::uint64_t tag, std::span<const std::byte> data) = 0;
  /// With a `length`, the message may be shorter than `data`, and has_finished() writes its size.
  virtual void receive(int peer, std::uint64_t tag, std::span<std::byte> data,
                       std::size_t* length) = 0;

  /// How many sends and receives there have been.
  virtual std::uint64_t posted() const = 0;
  /// Moves data. Returns whether the first `count` of those have ended.
  virtual bool has_finished(std::uint64_t count) = 0;

  /// Gives up the messages in flight, which may go on using `memory`.
  virtual void abandon(std::shared_ptr<void> memory) noexcept = 0;
};

}  // namespace allstep::detail::messages
