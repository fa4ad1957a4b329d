#pragma once

#include <functional>
#include <map>
#include <optional>

#include "runtime/reducer/block.h"
#include "runtime/reducer/lending_allocator.h"

namespace allstep::detail {

/// Lets backward compute large gradients in their buckets, which saves copying them there.
///
/// It learns which of backward's allocations of a size becomes which gradient, and gives that one
/// the gradient's place. A wrong guess costs only time: a tensor that still has the place when it
/// is needed gets a private copy, and the place is not lent again.
class Loans final : public Lender {
 public:
  explicit Loans(const Block& block);
  virtual ~Loans() = default;

  /// Before a backward. `is_free` tells whether a parameter's place holds nothing yet.
  void begin(std::function<bool(int)> is_free);
  /// Whether the gradient is in its place, and nothing else has it.
  bool is_in_place(int parameter, const at::Tensor& gradient);
  /// Before a parameter's place is written.
  void reclaim(int parameter);
  /// After a backward.
  void end();

  std::shared_ptr<Alias> lend(std::size_t bytes) override;
  void note(const void* data, std::size_t bytes) override;

  bool empty() const { return places_.empty(); }

 private:
  /// A size, and how many allocations of it there were before in this backward.
  using Turn = std::pair<std::size_t, int>;

  struct Place {
    std::byte* address;
    at::Tensor view;
    std::shared_ptr<Alias> alias;
    std::optional<Turn> last_turn;
    at::Tensor gradient;  ///< Held, so that autograd does not add to it in place.
    bool may_be_lent = true;
  };

  std::map<int, Place> places_;
  std::map<Turn, int> expected_;
  std::map<std::size_t, int> allocations_;
  std::map<const void*, Turn> turns_;
  std::function<bool(int)> is_free_;
};

}  // namespace allstep::detail
