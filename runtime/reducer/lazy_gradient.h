#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "runtime/reducer/exchange.h"

namespace allstep::detail {

/// What `.grad` stands for while its bucket does not hold it: it is spread over the ranks, or has
/// yet to be divided by the update.
///
/// Its tensors have no memory until an operator uses one. The gradient is then put together in a
/// copy, or the operator throws if that would take a collective. Zeroing needs neither.
class LazyGradient {
 public:
  using Raise = void (*)(const char* message);

  /// A tensor for a new LazyGradient.
  static at::Tensor make(std::shared_ptr<const Exchange> exchange, int parameter, Raise raise);
  /// Null for any other tensor.
  static std::shared_ptr<LazyGradient> of(const at::Tensor& tensor);

  /// Makes it stand for what `exchange` holds now, whatever was done to it.
  void reset(std::shared_ptr<const Exchange> exchange, int parameter);
  /// Lets go of the exchange. With `keep_value` it is read first, if it can be.
  void release(bool keep_value);

  bool stands_for(const Exchange& exchange, int parameter) const {
    return exchange_.get() == &exchange && parameter_ == parameter;
  }

  /// Adds a gradient without putting this one together. False if the user has written to it.
  bool add(const at::Tensor& gradient);

  /// The value is what the exchange holds, unless the user has overwritten that, plus `extra`.
  struct Edits {
    bool overwritten = false;
    at::Tensor extra;
  };
  Edits edits() const;

  // For the operators.
  bool can_be_read() const;
  void zero();
  /// Puts the gradient together, and points `tensor` at it.
  void use(const at::Tensor& tensor, bool writes);

 private:
  enum class State : std::uint8_t { Unread, Zeroed, Read, Written };

  void read();

  std::shared_ptr<const Exchange> exchange_;
  int parameter_ = 0;
  Raise raise_ = nullptr;
  State state_ = State::Unread;
  at::Tensor added_;
  at::Tensor copy_;
  std::uint64_t fingerprint_ = 0;  ///< Of a copy on the host, to which NumPy can write unseen.
};

}  // namespace allstep::detail
