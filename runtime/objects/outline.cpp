#include "runtime/objects/outline.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include <utility>

#include "common/wire.h"
#include "runtime/base/tensor_parts.h"

namespace allstep::detail {
namespace {

enum class Tag : char { Nothing, Bool, Integer, Float, String, Dense, Sparse, List, Tuple, Dict };

class OutlineWriter {
 public:
  explicit OutlineWriter(Outline::Sparse sparse) : sparse_(sparse) {}

  Outline take() { return std::move(outline_); }
  void add(const Value& value) { std::visit(*this, value.variant()); }

  template <typename... Fields>
  void put(Tag tag, const Fields&... fields) {
    outline_.bytes.push_back(static_cast<char>(tag));
    (wire::append(outline_.bytes, fields), ...);
  }

  void operator()(std::monostate /*nothing*/) { put(Tag::Nothing); }
  void operator()(bool flag) { put(Tag::Bool, flag); }
  void operator()(std::int64_t number) { put(Tag::Integer, number); }
  void operator()(double number) { put(Tag::Float, number); }
  void operator()(const std::string& text) { put(Tag::String, text); }
  void operator()(const List& items) { add_items(Tag::List, items); }
  void operator()(const Tuple& fields) { add_items(Tag::Tuple, fields); }

  void operator()(const Dict& fields) {
    put(Tag::Dict, fields.size());
    for (const auto& [key, field] : fields) {
      wire::append(outline_.bytes, key);
      add(field);
    }
  }

  void operator()(const at::Tensor& tensor) {
    if (tensor.layout() == at::kStrided || sparse_ == Outline::Sparse::MadeDense) {
      put(Tag::Dense);
      return add_dense(tensor.detach().to_dense());
    }
    const at::Tensor coo = tensor.is_sparse() ? tensor.detach() : tensor.detach().to_sparse();
    put(Tag::Sparse, coo.sizes(), coo.is_coalesced());
    add_dense(coo._indices());
    add_dense(coo._values());
  }

 private:
  void add_items(Tag tag, const std::vector<Value>& items) {
    put(tag, items.size());
    for (const Value& item : items) add(item);
  }

  void add_dense(const at::Tensor& dense) {
    outline_.bytes += wire::pack(dense.scalar_type(), dense.sizes());
    outline_.tensors.push_back(as_plain(dense));
  }

  Outline::Sparse sparse_;
  Outline outline_;
};

class OutlineReader {
 public:
  OutlineReader(std::string_view bytes, std::vector<at::Tensor>& unfilled)
      : in_(bytes), unfilled_(unfilled) {}

  Value whole() {
    Value value = next();
    if (!in_.ok() || in_.more()) refuse();
    return value;
  }

 private:
  [[noreturn]] static void refuse() { throw Error("a value from another rank is damaged"); }

  /// Gives the next value's content to `keep`, so that a list can make its item in place.
  template <typename Keep>
  void read(const Keep& keep) {
    switch (in_.number<Tag>()) {
      case Tag::Nothing:
        return keep(Value());
      case Tag::Bool:
        return keep(in_.number<std::uint8_t>() != 0);
      case Tag::Integer:
        return keep(in_.number<std::int64_t>());
      case Tag::Float:
        return keep(in_.number<double>());
      case Tag::String:
        return keep(in_.text());
      case Tag::Dense:
        return keep(dense());
      case Tag::Sparse:
        return keep(sparse());
      case Tag::List:
        return keep(items<List>());
      case Tag::Tuple:
        return keep(items<Tuple>());
      case Tag::Dict:
        return keep(fields());
    }
    refuse();
  }

  Value next() {
    Value value;
    read([&](auto content) { value = std::move(content); });
    return value;
  }

  /// The length of a sequence. Each of its items takes at least a byte.
  std::size_t count() {
    const auto count = in_.number<std::uint64_t>();
    if (count > in_.rest().size()) refuse();
    return count;
  }

  template <typename Items>
  Items items() {
    Items items;
    const std::size_t size = count();
    items.reserve(size);
    while (items.size() < size) read([&](auto content) { items.emplace_back(std::move(content)); });
    return items;
  }

  Dict fields() {
    Dict fields(count());
    for (auto& [key, field] : fields) {
      key = in_.view();
      field = next();
    }
    return fields;
  }

  std::vector<std::int64_t> sizes() {
    std::vector<std::int64_t> sizes(count());
    for (std::int64_t& size : sizes) size = in_.number<std::int64_t>();
    return sizes;
  }

  at::Tensor dense() {
    const auto type = in_.number<at::ScalarType>();
    return unfilled_.emplace_back(at::empty(sizes(), type));
  }

  at::Tensor sparse() {
    const std::vector<std::int64_t> shape = sizes();
    const bool coalesced = in_.number<std::uint8_t>() != 0;
    const at::Tensor indices = dense();
    const at::Tensor values = dense();
    return at::_sparse_coo_tensor_unsafe(indices, values, shape,
                                         values.options().layout(at::kSparse), coalesced);
  }

  wire::Reader in_;
  std::vector<at::Tensor>& unfilled_;
};

}  // namespace

Outline Outline::of(const Value& value, Sparse sparse) {
  OutlineWriter writer(sparse);
  writer.add(value);
  return writer.take();
}

Outline Outline::of_pair(const Value& first, const Value& second) {
  OutlineWriter writer(Sparse::MadeDense);
  writer.put(Tag::Tuple, std::uint64_t{2});
  writer.add(first);
  writer.add(second);
  return writer.take();
}

Value read_outline(std::string_view bytes, std::vector<at::Tensor>& unfilled) {
  return OutlineReader(bytes, unfilled).whole();
}

}  // namespace allstep::detail
