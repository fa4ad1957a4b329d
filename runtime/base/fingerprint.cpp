#include "runtime/base/fingerprint.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <vector>

#include "common/checksum.h"
#include "common/hash.h"
#include "common/text.h"
#include "runtime/base/tensor_parts.h"

namespace allstep::detail {
namespace {

struct ValueHasher {
  std::uint64_t operator()(std::monostate /*nothing*/) const { return 0; }
  std::uint64_t operator()(bool flag) const { return flag ? 1 : 0; }
  std::uint64_t operator()(std::int64_t number) const { return number; }
  std::uint64_t operator()(double number) const {
    return std::isnan(number) ? 1 : std::bit_cast<std::uint64_t>(number + 0.0);
  }
  std::uint64_t operator()(const std::string& text) const { return stable_hash(text); }
  std::uint64_t operator()(const at::Tensor& tensor) const {
    std::uint64_t hash = stable_hash(show(tensor));
    const at::Tensor data = tensor.is_quantized() ? tensor.int_repr() : tensor.detach();
    for (const at::Tensor& part : dense_parts(data)) {
      const at::Tensor dense = as_plain(part).cpu().resolve_conj().resolve_neg().contiguous();
      hash =
          mix(hash, checksum({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()}));
    }
    return hash;
  }
  std::uint64_t operator()(const std::vector<Value>& items) const {
    std::uint64_t hash = 0;
    for (const Value& item : items) hash = mix(hash, fingerprint(item));
    return hash;
  }
  /// In any order.
  std::uint64_t operator()(const Dict& fields) const {
    std::uint64_t hash = 0;
    for (const auto& [key, field] : fields) hash += mix(stable_hash(key), fingerprint(field));
    return hash;
  }
};

struct ValuePrinter {
  std::string operator()(std::monostate /*nothing*/) const { return "nothing"; }
  std::string operator()(bool flag) const { return flag ? "true" : "false"; }
  std::string operator()(std::int64_t number) const { return std::to_string(number); }
  std::string operator()(double number) const {
    std::array<char, 32> text{};
    return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
  }
  std::string operator()(const std::string& text) const { return text; }
  std::string operator()(const at::Tensor& tensor) const {
    return concat(tensor.scalar_type(), tensor.sizes());
  }
  std::string operator()(const std::vector<Value>& items) const {
    std::vector<std::string> parts;
    parts.reserve(items.size());
    for (const Value& item : items) parts.push_back(show(item));
    return concat('(', join(parts), ')');
  }
  std::string operator()(const Dict& fields) const {
    std::vector<std::string> parts;
    for (const auto& [key, field] : fields) parts.push_back(concat(key, ": ", show(field)));
    return concat('{', join(parts), '}');
  }
};

}  // namespace

std::uint64_t fingerprint(const Value& value) {
  return mix(value.variant().index(), std::visit(ValueHasher(), value.variant()));
}

std::string show(const Value& value) { return std::visit(ValuePrinter(), value.variant()); }

}  // namespace allstep::detail
