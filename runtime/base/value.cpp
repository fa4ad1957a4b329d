#include <allstep/value.h>

#include <array>

#include "common/text.h"

namespace allstep {
namespace {

constexpr std::array<std::string_view, std::variant_size_v<Value::Variant>> kKinds{
    "nothing", "bool", "integer", "float", "string", "tensor", "list", "tuple", "dict"};

}  // namespace

// Flattened, since the variant's own functions would be calls between libraries, for each item.
[[gnu::flatten]] Value::Value(const Value& other) = default;
[[gnu::flatten]] Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
[[gnu::flatten]] Value::~Value() = default;

std::string_view Value::kind() const { return kKinds.at(data_.index()); }

void Value::refuse(std::size_t wanted) const {
  throw Error(detail::concat("the value holds ", kind(), ", not ", kKinds.at(wanted)));
}

const Value* Value::find(std::string_view key) const {
  for (const auto& [name, field] : as<Dict>()) {
    if (name == key) return &field;
  }
  return nullptr;
}

const Value& Value::operator[](std::string_view key) const {
  if (const Value* field = find(key)) return *field;
  throw Error(detail::concat("the dict has no key \"", key, '"'));
}

const Value& Value::operator[](std::size_t index) const {
  using Items = std::vector<Value>;
  const Items& items = is<Tuple>() ? static_cast<const Items&>(as<Tuple>()) : as<List>();
  if (index < items.size()) return items[index];
  throw Error(detail::concat("the ", kind(), " has ", items.size(), " items, so no item ", index));
}

}  // namespace allstep
