#include "runtime/objects/message.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>

#include "runtime/base/tensor_parts.h"
#include "runtime/base/value_json.h"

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

// A dense tensor's form is [type, sizes], and a sparse one's [indices, values, sizes, coalesced].
OutgoingMessage::OutgoingMessage(const Value& value, Sparse sparse) {
  tensors_.resize(1);
  const auto add = [&](const at::Tensor& dense) {
    tensors_.push_back(as_plain(dense));
    return nlohmann::json{static_cast<int>(dense.scalar_type()), dense.sizes().vec()};
  };
  const auto outline = nlohmann::json::to_cbor(value_to_json(value, [&](const at::Tensor& tensor) {
    if (tensor.layout() == at::kStrided || sparse == Sparse::MadeDense)
      return add(tensor.detach().to_dense());
    const at::Tensor coo = tensor.is_sparse() ? tensor.detach() : tensor.detach().to_sparse();
    return nlohmann::json::array(
        {add(coo._indices()), add(coo._values()), coo.sizes().vec(), coo.is_coalesced()});
  }));
  tensors_[0] = at::empty({std::ssize(outline)}, at::kByte);
  std::ranges::copy(outline, tensors_[0].data_ptr<std::uint8_t>());
  for (const at::Tensor& tensor : tensors_) left_ += room_for(tensor);
  size_ = {std::ssize(outline), left_};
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
    auto* bytes = static_cast<std::uint8_t*>(tensor.data_ptr());
    std::memcpy(bytes + first, source.data(), source.size());
    if (current_ > 0 || first + std::ssize(source) < tensor.numel()) return;
    const auto outline = nlohmann::json::from_cbor(bytes, bytes + tensor.numel());
    const auto add = [&](const nlohmann::json& form) {
      return tensors_.emplace_back(at::empty(form[1].get<std::vector<std::int64_t>>(),
                                             static_cast<at::ScalarType>(form[0].get<int>())));
    };
    value_ = value_from_json(outline, [&](const nlohmann::json& form) {
      if (form.size() == 2) return add(form);
      const at::Tensor indices = add(form[0]);
      const at::Tensor values = add(form[1]);
      return at::_sparse_coo_tensor_unsafe(
          indices, values, form[2].get<std::vector<std::int64_t>>(),
          values.options().layout(at::kSparse), form[3].get<bool>());
    });
  });
}

std::string to_bytes(const Value& value) {
  OutgoingMessage message(value, OutgoingMessage::Sparse::Kept);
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
