#include "runtime/objects/message.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>

namespace allstep::detail {
namespace {

std::int64_t bytes_in(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

std::int64_t room_for(const at::Tensor& tensor) {
  return (bytes_in(tensor) + kMessageAlignment - 1) / kMessageAlignment * kMessageAlignment;
}

}  // namespace

template <typename Copy>
void Message::advance(std::span<std::byte> memory, const Copy& copy) {
  while (left_ > 0 && !memory.empty()) {
    const std::int64_t room = room_for(tensors_[current_]);
    const std::int64_t passed = std::min(room - offset_, std::ssize(memory));
    const std::int64_t copied = std::min(passed, bytes_in(tensors_[current_]) - offset_);
    if (copied > 0) copy(tensors_[current_], offset_, memory.first(copied));
    memory = memory.subspan(passed);
    left_ -= passed;
    offset_ += passed;
    if (offset_ < room) continue;
    tensors_[current_++].reset();
    offset_ = 0;
  }
}

OutgoingMessage::OutgoingMessage(Outline outline) {
  const std::int64_t length = std::ssize(outline.bytes);
  tensors_ = std::move(outline.tensors);
  tensors_.insert(tensors_.begin(), at::empty({length}, at::kByte));
  std::memcpy(tensors_[0].data_ptr(), outline.bytes.data(), length);
  for (const at::Tensor& tensor : tensors_) left_ += room_for(tensor);
  size_ = {length, left_};
}

void OutgoingMessage::send_into(std::span<std::byte> memory) {
  advance(memory, [](at::Tensor& tensor, std::int64_t first, std::span<std::byte> target) {
    at::Tensor source = tensor;
    if (std::ssize(target) < bytes_in(tensor)) {
      tensor = tensor.reshape(-1);
      source = tensor.narrow(0, first / tensor.element_size(),
                             std::ssize(target) / tensor.element_size());
    }
    at::from_blob(target.data(), source.sizes(), source.scalar_type()).copy_(source);
  });
}

IncomingMessage::IncomingMessage(MessageSize size) {
  tensors_ = {at::empty({size.outline}, at::kByte)};
  left_ = size.total;
}

void IncomingMessage::receive_from(std::span<std::byte> memory) {
  // The tensor is a copy, since reading the outline adds to the list that it is in.
  advance(memory, [&](at::Tensor tensor, std::int64_t first, std::span<std::byte> source) {
    auto* bytes = static_cast<char*>(tensor.data_ptr());
    std::memcpy(bytes + first, source.data(), source.size());
    if (current_ > 0 || first + std::ssize(source) < tensor.numel()) return;
    value_ = read_outline({bytes, tensor.nbytes()}, tensors_);
  });
}

std::string to_bytes(const Value& value) {
  OutgoingMessage message(Outline::of(value, Outline::Sparse::Kept));
  const MessageSize size = message.size();
  std::string bytes(sizeof size + size.total, '\0');
  std::memcpy(bytes.data(), &size, sizeof size);
  message.send_into(std::as_writable_bytes(std::span(bytes)).subspan(sizeof size));
  return bytes;
}

Value from_bytes(std::string_view bytes) {
  MessageSize size;
  std::memcpy(&size, bytes.data(), sizeof size);
  IncomingMessage message(size);
  std::string body(bytes.substr(sizeof size));
  message.receive_from(std::as_writable_bytes(std::span(body)));
  return message.take();
}

}  // namespace allstep::detail
