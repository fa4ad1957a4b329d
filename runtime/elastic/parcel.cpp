#include "runtime/elastic/parcel.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <allstep/gather.h>
#include <c10/core/InferenceMode.h>

#include <cstdint>
#include <cstring>
#include <vector>

#include "runtime/base/change_tensors.h"
#include "runtime/base/tensor_parts.h"
#include "runtime/base/value_json.h"
#include "runtime/replica/model_sync.h"

namespace allstep::detail {
namespace {

/// A value taken apart. The outline refers to the parts, which are plain, contiguous and on the
/// CPU.
struct Parcel {
  explicit Parcel(const Value& value) {
    outline["parts"] = nlohmann::json::array();
    outline["value"] = value_to_json(value, [this](const at::Tensor& tensor) {
      if (tensor.layout() == at::kStrided) return add(tensor);
      const at::Tensor sparse = tensor.is_sparse() ? tensor.detach() : tensor.detach().to_sparse();
      return nlohmann::json{{"indices", add(sparse._indices())},
                            {"values", add(sparse._values())},
                            {"sizes", sparse.sizes().vec()},
                            {"coalesced", sparse.is_coalesced()}};
    });
  }

  /// One whose parts are yet to be filled.
  explicit Parcel(std::string_view bytes) : outline(nlohmann::json::from_cbor(bytes)) {
    for (const nlohmann::json& part : outline["parts"]) {
      parts.emplace_back("state", at::empty(part[1].get<std::vector<std::int64_t>>(),
                                            static_cast<at::ScalarType>(part[0].get<int>())));
    }
  }

  std::string outline_bytes() const {
    std::string bytes;
    nlohmann::json::to_cbor(outline, bytes);
    return bytes;
  }

  Value value() const {
    return value_from_json(outline["value"], [this](const nlohmann::json& reference) {
      if (reference.is_array()) return find(reference);
      const at::Tensor values = find(reference["values"]);
      return at::_sparse_coo_tensor_unsafe(
          find(reference["indices"]), values, reference["sizes"].get<std::vector<std::int64_t>>(),
          values.options().layout(at::kSparse), reference["coalesced"].get<bool>());
    });
  }

  nlohmann::json add(const at::Tensor& tensor) {
    const at::Tensor plain = as_plain(tensor.detach()).cpu().contiguous();
    outline["parts"].push_back({static_cast<int>(plain.scalar_type()), plain.sizes().vec()});
    parts.emplace_back("state", plain);
    return {parts.size() - 1, static_cast<int>(tensor.scalar_type())};
  }

  at::Tensor find(const nlohmann::json& reference) const {
    return from_plain(parts.at(reference[0].get<std::size_t>()).second,
                      static_cast<at::ScalarType>(reference[1].get<int>()));
  }

  nlohmann::json outline;
  NamedTensors parts;
};

}  // namespace

std::string to_bytes(const Value& value) {
  const Parcel parcel(value);
  const std::string outline = parcel.outline_bytes();
  const std::uint64_t length = outline.size();
  std::string bytes(reinterpret_cast<const char*>(&length), sizeof length);
  bytes += outline;
  for (const auto& [name, part] : parcel.parts) {
    if (part.numel() == 0) continue;
    bytes.append(static_cast<const char*>(part.const_data_ptr()), part.nbytes());
  }
  return bytes;
}

Value from_bytes(std::string_view bytes) {
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  const Parcel parcel(bytes.substr(sizeof length, length));
  bytes.remove_prefix(sizeof length + length);
  for (const auto& [name, part] : parcel.parts) {
    bytes.remove_prefix(bytes.copy(static_cast<char*>(part.data_ptr()), part.nbytes()));
  }
  return parcel.value();
}

Value send_parcel(const Group& group, const Value& value, int root, const Call& call) {
  const bool sends = group.rank() == root;
  const Parcel mine(sends ? value : Value());
  const Value outline = broadcast(group, mine.outline_bytes(), root, call);
  if (sends) {
    broadcast_tensors(group, mine.parts, root, call);
    return value;
  }
  const Parcel parcel(std::string_view(outline.as<std::string>()));
  broadcast_tensors(group, parcel.parts, root, call);
  return parcel.value();
}

Value cloned(const Value& value, bool to_cpu) {
  return change_tensors(value, [to_cpu](const at::Tensor& tensor) {
    const c10::InferenceMode ordinary(false);
    return to_cpu && !tensor.is_cpu() ? tensor.detach().cpu() : tensor.detach().clone();
  });
}

}  // namespace allstep::detail
