#pragma once

#include <functional>

namespace allstep::detail {

/// While it lives, calls a function before each operator that draws a dropout mask, and before each
/// compiled graph, which may. Forward is not wrapped, so nothing else tells that the first one has
/// begun. It slows every operator a little.
class DropoutWatch {
 public:
  explicit DropoutWatch(std::function<void()> before_dropout);
  DropoutWatch(const DropoutWatch&) = delete;
  DropoutWatch& operator=(const DropoutWatch&) = delete;
  ~DropoutWatch();

 private:
  std::function<void()> before_dropout_;
};

}  // namespace allstep::detail
