#include "runtime/base/value_json.h"

#include <algorithm>
#include <cmath>

namespace allstep::detail {
namespace {

using nlohmann::json;

json tagged(const char* tag, json content) { return json::object({{tag, std::move(content)}}); }

json string_to_json(const std::string& text) {
  json plain = text;
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) return plain;
  try {
    static_cast<void>(plain.dump());
    return plain;
  } catch (const json::type_error&) {
    return tagged("bytes", std::vector<std::uint8_t>(text.begin(), text.end()));
  }
}

std::string string_from_json(const json& text) {
  if (text.is_string()) return text.get<std::string>();
  const auto bytes = text.at("bytes").get<std::vector<std::uint8_t>>();
  return {bytes.begin(), bytes.end()};
}

struct Encoder {
  const std::function<json(const at::Tensor&)>& refer;

  json operator()(std::monostate /*nothing*/) const { return nullptr; }
  json operator()(bool flag) const { return flag; }
  json operator()(std::int64_t number) const { return number; }
  json operator()(double number) const {
    return std::isfinite(number) ? json(number) : tagged("float", std::to_string(number));
  }
  json operator()(const std::string& text) const { return string_to_json(text); }
  json operator()(const at::Tensor& tensor) const { return tagged("tensor", refer(tensor)); }
  json operator()(const List& items) const { return array(items); }
  json operator()(const Tuple& fields) const { return tagged("tuple", array(fields)); }
  json operator()(const Dict& fields) const {
    json pairs = json::array();
    for (const auto& [key, field] : fields) {
      pairs.push_back(json::array({string_to_json(key), std::visit(*this, field.variant())}));
    }
    return tagged("dict", std::move(pairs));
  }

  json array(const std::vector<Value>& items) const {
    json result = json::array();
    for (const Value& item : items) result.push_back(std::visit(*this, item.variant()));
    return result;
  }
};

}  // namespace

json value_to_json(const Value& value, const std::function<json(const at::Tensor&)>& refer) {
  return std::visit(Encoder{refer}, value.variant());
}

Value value_from_json(const json& json,
                      const std::function<at::Tensor(const nlohmann::json&)>& resolve) {
  const auto fill = [&](auto items, const nlohmann::json& array) -> Value {
    for (const auto& item : array) items.push_back(value_from_json(item, resolve));
    return items;
  };
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_string() || json.contains("bytes")) return string_from_json(json);
  if (json.is_array()) return fill(List(), json);
  if (json.contains("tuple")) return fill(Tuple(), json["tuple"]);
  if (json.contains("tensor")) return resolve(json["tensor"]);
  if (json.contains("float")) return std::stod(json["float"].get<std::string>());
  Dict fields;
  for (const auto& pair : json.at("dict")) {
    fields.emplace_back(string_from_json(pair.at(0)), value_from_json(pair.at(1), resolve));
  }
  return fields;
}

}  // namespace allstep::detail
