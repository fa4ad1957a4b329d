#pragma once

#include <allstep/group.h>
#include <allstep/value.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/objects/outline.h"

// A value as a stream of bytes: its outline, then each tensor's elements. It is made and
// taken in pieces, so that neither side needs a second copy of it.
namespace allstep::detail {

/// Every length in a stream is a multiple of this, so no element is cut in two.
inline constexpr std::int64_t kMessageAlignment = 16;

struct MessageSize {
  std::int64_t outline = 0;
  std::int64_t total = 0;
};

/// The tensors of a stream, and a place in them.
class Message {
 public:
  /// Bytes that are still to be sent or received.
  std::int64_t left() const { return left_; }

 protected:
  /// Calls `copy(tensor, first byte, memory)` for each stretch of a tensor that is next.
  template <typename Copy>
  void advance(std::span<std::byte> memory, const Copy& copy);

  std::vector<at::Tensor> tensors_;
  std::size_t current_ = 0;
  std::int64_t offset_ = 0;
  std::int64_t left_ = 0;
};

class OutgoingMessage : public Message {
 public:
  explicit OutgoingMessage(Outline outline);

  MessageSize size() const { return size_; }
  /// Fills `memory`, as far as there are bytes left.
  void send_into(std::span<std::byte> memory);

 private:
  MessageSize size_;
};

class IncomingMessage : public Message {
 public:
  explicit IncomingMessage(MessageSize size);

  void receive_from(std::span<std::byte> memory);
  /// Once nothing is left. Its tensors are on the CPU.
  Value take() { return std::move(value_); }

 private:
  Value value_;
};

// For a job's state, in which a sparse tensor stays sparse.

std::string to_bytes(const Value& value);
Value from_bytes(std::string_view bytes);

/// Collective. The root's value, with its tensors on the CPU. The root gets its own back, uncopied.
Value broadcast_state(const Group& group, const Value& value, int root, const Call& call);

}  // namespace allstep::detail
