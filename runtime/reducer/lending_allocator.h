#pragma once

#include <cstddef>
#include <memory>

namespace allstep::detail {

/// Shared memory under a second address, so that it can be lent to a tensor and still be taken
/// back.
class Alias {
 public:
  /// Null if the system cannot map it twice.
  static std::shared_ptr<Alias> of(std::byte* shared, std::size_t bytes);

  Alias(std::byte* pages, std::size_t page_bytes, std::byte* data)
      : pages_(pages), page_bytes_(page_bytes), data_(data) {}
  Alias(const Alias&) = delete;
  Alias& operator=(const Alias&) = delete;
  ~Alias();

  std::byte* data() const { return data_; }
  /// Puts a private copy at the second address, for good.
  void detach() const;

 private:
  std::byte* pages_;
  std::size_t page_bytes_;
  std::byte* data_;
};

/// Is offered the CPU allocations of LibTorch on a thread, while a Lending of it lives there.
class Lender {
 public:
  /// The memory to use, of which the tensor then holds a copy of the pointer, or null.
  virtual std::shared_ptr<Alias> lend(std::size_t bytes) = 0;
  /// Hears of the ordinary memory that was used instead.
  virtual void note(const void* data, std::size_t bytes) = 0;

 protected:
  ~Lender() = default;
};

class Lending {
 public:
  /// Smaller tensors are in the cache when they are copied.
  static constexpr std::size_t kSmallest = std::size_t{128} << 10;

  explicit Lending(Lender* lender);
  Lending(const Lending&) = delete;
  Lending& operator=(const Lending&) = delete;
  ~Lending();

 private:
  Lender* outer_;
};

}  // namespace allstep::detail
