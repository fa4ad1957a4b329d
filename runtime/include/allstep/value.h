#pragma once

#include <ATen/core/Tensor.h>
#include <allstep/error.h>

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace allstep {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

class Value;

/// One item per sample. gather() concatenates the ranks' lists.
struct List : std::vector<Value> {
  using vector::vector;
};

/// A fixed number of fields. gather() joins them one by one.
struct Tuple : std::vector<Value> {
  using vector::vector;
};

/// Named fields, in the order given. gather() joins them key by key.
struct Dict : std::vector<std::pair<std::string, Value>> {
  using vector::vector;
};

/// Whatever a model returns: nothing, a number, a string, a tensor, or a nest of them.
class Value {
 public:
  using Variant = std::variant<std::monostate, bool, std::int64_t, double, std::string, at::Tensor,
                               List, Tuple, Dict>;

  // Out of line: inlined, they are slow to compile and draw false warnings from GCC 12.
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  Value() = default;
  Value(bool flag) : data_(flag) {}
  template <std::integral Integer>
  Value(Integer number) : data_(static_cast<std::int64_t>(number)) {}
  Value(double number) : data_(number) {}
  Value(const char* text) : data_(std::string(text)) {}
  Value(std::string text) : data_(std::move(text)) {}
  /// An undefined tensor is nothing.
  Value(at::Tensor tensor) {
    if (tensor.defined()) data_ = std::move(tensor);
  }
  Value(List items) : data_(std::move(items)) {}
  Value(Tuple fields) : data_(std::move(fields)) {}
  Value(Dict fields) : data_(std::move(fields)) {}

  template <typename Kind>
  bool is() const {
    return std::holds_alternative<Kind>(data_);
  }
  bool is_none() const { return is<std::monostate>(); }

  /// Throws if it holds another kind.
  template <typename Kind>
  const Kind& as() const {
    if (!is<Kind>()) refuse(Variant(std::in_place_type<Kind>).index());
    return std::get<Kind>(data_);
  }

  /// A dict's field; find() gives null where the other throws.
  const Value& operator[](std::string_view key) const;
  const Value* find(std::string_view key) const;
  /// An item of a list or tuple.
  const Value& operator[](std::size_t index) const;

  /// "tensor", "list" and so on.
  std::string_view kind() const;
  const Variant& variant() const { return data_; }

 private:
  [[noreturn]] void refuse(std::size_t wanted) const;

  Variant data_;
};

}  // namespace allstep
