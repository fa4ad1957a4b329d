#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tests/standin/streams.h"

namespace allstep::standin {

/// An operator or collective that touches memory.
struct Toucher {
  std::string_view name;
  int stream = 0;
  Clock clock;
};

/// Device memory. Its addresses cannot be read or written; the bytes lie in a second mapping.
///
/// It is cached as LibTorch caches CUDA's: a freed block goes back to the stream that it was
/// allocated on, whatever other streams still do with it.
class Memory {
 public:
  /// For a block from outside LibTorch's allocator. Its next owner may be on any stream, and so
  /// races with whatever the host has not seen end.
  static constexpr int kNoStream = -1;

  Memory();

  /// Null if there is no room. Every byte is 0xFF, which is NaN in each floating type.
  void* allocate(std::size_t bytes, int stream);
  void release(void* address);
  /// Keeps the block from being reused before `stream` is done with it.
  void record_stream(const void* address, int stream);

  bool holds(const void* address) const;
  /// Where the bytes of a device address are.
  std::byte* on_host(const void* address) const;
  std::span<const std::byte> all_on_host() const;

  /// Notes the access, or describes the earlier one on another stream that it races with.
  std::optional<std::string> touch(const void* address, std::size_t bytes, bool writes,
                                   const Toucher& toucher);

 private:
  struct Range {
    std::size_t begin;
    std::size_t end;
    bool written;

    auto operator<=>(const Range&) const = default;
  };
  struct Access {
    std::uint64_t tick = 0;
    std::string_view name;
  };
  /// What one stream has done to a block.
  struct History {
    Access last;
    std::map<Range, Access> ranges;
  };
  struct Block {
    std::size_t size;
    int stream;
    std::set<int> recorded;
    std::map<int, History> histories;
  };

  std::size_t offset_of(const void* address) const;
  Block& block_at(const void* address);

  std::byte* device_;
  std::byte* host_;
  std::mutex mutex_;
  std::size_t used_ = 0;
  std::map<std::size_t, Block> blocks_;
  std::map<std::pair<int, std::size_t>, std::vector<std::size_t>> free_;  ///< By stream and size.
};

/// Host memory that copies use without blocking. What the device copies to it is garbage until the
/// host has seen the copy end.
class PinnedMemory {
 public:
  void* allocate(std::size_t bytes);
  void release(void* address);
  bool holds(const void* address);

  /// Takes away the bytes that `copy` has just written.
  void withhold(std::span<std::byte> bytes, const Toucher& copy);
  /// Puts back those of the copies that `clock` covers, in the block at `only` if that is given.
  void deliver(const Clock& clock, const void* only = nullptr);

 private:
  using Block = std::shared_ptr<std::vector<std::byte>>;
  struct Delivery {
    int stream;
    std::uint64_t tick;
    Block block;
    std::byte* target;
    std::vector<std::byte> bytes;
  };

  Block block_at(const void* address) const;

  std::mutex mutex_;
  std::map<const void*, Block> blocks_;
  std::vector<Delivery> deliveries_;
};

}  // namespace allstep::standin
