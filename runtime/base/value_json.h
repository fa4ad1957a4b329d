#pragma once

#include <allstep/value.h>

#include <functional>
#include <nlohmann/json.hpp>

// Values as JSON, for checkpoints. What JSON lacks is an object with one key:
// {"tuple": [...]}, {"dict": [[key, value], ...]}, {"float": "nan"}, {"bytes": [...]} for a string
// that is not UTF-8, and {"tensor": reference}.
namespace allstep::detail {

/// `refer` stores a tensor elsewhere, and returns a reference to it.
nlohmann::json value_to_json(const Value& value,
                             const std::function<nlohmann::json(const at::Tensor&)>& refer);

Value value_from_json(const nlohmann::json& json,
                      const std::function<at::Tensor(const nlohmann::json&)>& resolve);

}  // namespace allstep::detail
