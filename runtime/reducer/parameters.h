#pragma once

#include <allstep/value.h>

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/reducer/layout.h"

namespace allstep::detail {

/// A model's distinct parameters, under indices that stay the same when the model changes.
class Parameters {
 public:
  int count() const { return static_cast<int>(tensors_.size()); }
  const std::string& name(int index) const { return names_[index]; }
  /// One that the model no longer has is empty, frozen and nameless.
  const at::Tensor& tensor(int index) const { return tensors_[index]; }
  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  const std::vector<Shape>& shapes() const { return shapes_; }

  std::optional<int> find(const at::Tensor& tensor) const;
  std::unordered_map<std::string, int> by_name() const;

  /// Whether the parameter still has the type, sizes, strides and device that it came with.
  bool is_unchanged(int index) const;
  bool are_unchanged() const;

  /// Takes the parameters that the model has now. One keeps its index if it is the same tensor, or
  /// else takes that of a vanished one of its name. Returns the indices whose tensor is another.
  std::vector<int> follow(const NamedTensors& current);

 private:
  std::vector<std::string> names_;
  std::vector<at::Tensor> tensors_;
  std::vector<Shape> shapes_;
  std::vector<at::Device> devices_;
  std::unordered_map<const void*, int> indices_;
};

}  // namespace allstep::detail
