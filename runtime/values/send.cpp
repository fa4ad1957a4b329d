// Sending values between ranks.

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <allstep/gather.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/group/group_state.h"
#include "runtime/values/results.h"
#include "runtime/values/value_json.h"

namespace allstep {
namespace {

using nlohmann::json;

// A message is the length of its outline, the tensors' elements, and the outline in CBOR.
constexpr std::int64_t kAlignment = 16;

std::int64_t aligned(std::int64_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

char* bytes_of(const at::Tensor& message) { return static_cast<char*>(message.data_ptr()); }

at::Tensor pack(const Value& value) {
  std::vector<std::pair<std::int64_t, at::Tensor>> tensors;
  std::int64_t end = kAlignment;
  const auto outline = json::to_cbor(detail::value_to_json(value, [&](const at::Tensor& tensor) {
    tensors.emplace_back(end, tensor.detach().to_dense());
    json reference = {end, static_cast<int>(tensor.scalar_type()), tensor.sizes().vec()};
    end += aligned(tensor.numel() * tensor.element_size());
    return reference;
  }));
  const std::int64_t length = std::ssize(outline);
  at::Tensor message = at::empty({end + length}, at::kByte);
  std::memcpy(bytes_of(message), &length, sizeof length);
  for (const auto& [offset, tensor] : tensors) {
    at::from_blob(bytes_of(message) + offset, tensor.sizes(), tensor.scalar_type()).copy_(tensor);
  }
  std::memcpy(bytes_of(message) + end, outline.data(), length);
  return message;
}

Value unpack(const at::Tensor& message) {
  std::int64_t length = 0;
  std::memcpy(&length, bytes_of(message), sizeof length);
  const char* end = bytes_of(message) + message.numel();
  return detail::value_from_json(json::from_cbor(end - length, end), [&](const json& reference) {
    return at::from_blob(bytes_of(message) + reference[0].get<std::int64_t>(),
                         reference[2].get<std::vector<std::int64_t>>(),
                         static_cast<at::ScalarType>(reference[1].get<int>()))
        .clone();
  });
}

Value send_from(const Group& group, int root, const at::Tensor& mine, std::int64_t bytes,
                const Call& call) {
  const at::Tensor message = group.rank() == root ? mine : at::empty({bytes}, at::kByte);
  group.broadcast(message, root, call);
  return unpack(message);
}

Call labelled(const Call& call, const char* label) {
  return call.label.empty() ? call.as(label) : call;
}

}  // namespace

std::vector<Value> gather_each(const Group& group, const Value& value, const Call& caller) {
  const Call call = labelled(caller, "gather");
  const at::Tensor mine = pack(value);
  std::vector<std::int64_t> sizes(group.size());
  sizes[group.rank()] = mine.numel();
  sizes = group.state().reduce(std::move(sizes), ReduceOp::Sum, call);

  // One all-gather, unless padding to the largest message would be most of the traffic.
  const std::int64_t largest = aligned(std::ranges::max(sizes));
  at::Tensor all;
  if (largest * group.size() <= 2 * std::reduce(sizes.begin(), sizes.end()) + (1 << 20)) {
    const at::Tensor padded = at::zeros({largest}, at::kByte);
    padded.narrow(0, 0, mine.numel()).copy_(mine);
    all = group.all_gather(padded, call);
  }
  std::vector<Value> values;
  values.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    values.push_back(all.defined() ? unpack(all[rank].narrow(0, 0, sizes[rank]))
                                   : send_from(group, rank, mine, sizes[rank], call));
  }
  return values;
}

std::vector<Value> detail::gather_results(const Group& group, const Value& value,
                                          const Call& call) {
  GroupState& state = group.state();
  state.samplers.declare_for_evaluation();
  const auto digest = static_cast<std::int64_t>(state.settings.digest());
  std::vector<Value> values;
  bool agreed = true;
  for (const Value& sent : gather_each(group, Tuple{value, digest}, call)) {
    values.push_back(sent[0]);
    agreed = agreed && sent[1].as<std::int64_t>() == digest;
  }
  if (!agreed) state.settings.check(group, call);
  return values;
}

Value broadcast(const Group& group, const Value& value, int root, const Call& caller) {
  const Call call = labelled(caller, "broadcast");
  const at::Tensor mine = pack(group.rank() == root ? value : Value());
  const at::Tensor bytes = at::zeros({}, at::kLong).fill_(mine.numel());
  group.broadcast(bytes, root, call);
  return send_from(group, root, mine, bytes.item<std::int64_t>(), call);
}

}  // namespace allstep
