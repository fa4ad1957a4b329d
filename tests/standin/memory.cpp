#include "tests/standin/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>
#include <stdexcept>

#include "common/text.h"
#include "tests/standin/device.h"

namespace allstep::standin {
namespace {

constexpr std::size_t kCapacity = std::size_t{32} << 30;
constexpr std::size_t kSmallestBlock = 512;
constexpr int kGarbage = 0xFF;

std::byte* reserve(int protection) {
  void* memory =
      ::mmap(nullptr, kCapacity, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::runtime_error("the stand-in device cannot map its memory");
  return static_cast<std::byte*>(memory);
}

std::string stream_name(int stream) {
  if (stream > Streams::kPooled) return "NCCL's stream";
  return stream == 0 ? "the default stream" : detail::concat("stream ", stream);
}

}  // namespace

Memory::Memory() : device_(reserve(PROT_NONE)), host_(reserve(PROT_READ | PROT_WRITE)) {}

void* Memory::allocate(std::size_t bytes, int stream) {
  if (bytes > kCapacity) return nullptr;
  const std::size_t size = std::bit_ceil(std::max(bytes, kSmallestBlock));
  std::unique_lock lock(mutex_);
  std::vector<std::size_t>& spare = free_[{stream, size}];
  if (spare.empty()) {
    if (size > kCapacity - used_) return nullptr;
    blocks_.emplace(used_, Block{size, stream});
    spare.push_back(used_);
    used_ += size;
  }
  const std::size_t offset = spare.back();
  spare.pop_back();
  const auto& histories = blocks_.at(offset).histories;
  const bool was_sent = histories.upper_bound(Streams::kPooled) != histories.end();
  lock.unlock();
  // The garbage stands for the new owner's first write, which comes in its stream's order.
  if (was_sent && stream != kNoStream) device().streams.now(stream).await();
  std::memset(host_ + offset, kGarbage, bytes);
  return device_ + offset;
}

void Memory::release(void* address) {
  const std::lock_guard lock(mutex_);
  Block& block = block_at(address);
  for (const int stream : block.recorded) {
    if (stream != block.stream) block.histories.erase(stream);
  }
  block.recorded.clear();
  // The next owner has to come after all that was done to the block.
  const std::size_t offset = offset_of(address);
  for (auto& [stream, history] : block.histories) {
    history.ranges = {{{offset, offset + block.size, true},
                       {history.last.tick, "an operator on a tensor that has been freed"}}};
  }
  free_[{block.stream, block.size}].push_back(offset);
}

void Memory::record_stream(const void* address, int stream) {
  const std::lock_guard lock(mutex_);
  if (holds(address)) block_at(address).recorded.insert(stream);
}

std::size_t Memory::offset_of(const void* address) const {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(device_);
}

Memory::Block& Memory::block_at(const void* address) {
  return std::prev(blocks_.upper_bound(offset_of(address)))->second;
}

bool Memory::holds(const void* address) const { return offset_of(address) < kCapacity; }

std::byte* Memory::on_host(const void* address) const {
  return address == nullptr ? nullptr : host_ + offset_of(address);
}

std::span<const std::byte> Memory::all_on_host() const { return {host_, kCapacity}; }

std::optional<std::string> Memory::touch(const void* address, std::size_t bytes, bool writes,
                                         const Toucher& toucher) {
  if (bytes == 0) return std::nullopt;
  const Range range{offset_of(address), offset_of(address) + bytes, writes};
  const std::lock_guard lock(mutex_);
  Block& block = block_at(address);
  for (const auto& [stream, history] : block.histories) {
    if (history.last.tick <= toucher.clock[stream]) continue;
    for (const auto& [earlier, access] : history.ranges) {
      if (access.tick <= toucher.clock[stream] || !(writes || earlier.written) ||
          earlier.end <= range.begin || range.end <= earlier.begin) {
        continue;
      }
      return detail::concat("a stream wait is missing: ", toucher.name, " on ",
                            stream_name(toucher.stream), writes ? " writes" : " reads",
                            " memory that ", access.name, " on ", stream_name(stream),
                            " may still ", earlier.written ? "write" : "read");
    }
  }
  History& history = block.histories[toucher.stream];
  history.ranges[range] = history.last = {toucher.clock[toucher.stream], toucher.name};
  return std::nullopt;
}

void* PinnedMemory::allocate(std::size_t bytes) {
  const auto block = std::make_shared<std::vector<std::byte>>(std::max<std::size_t>(bytes, 1));
  const std::lock_guard lock(mutex_);
  blocks_.emplace(block->data(), block);
  return block->data();
}

void PinnedMemory::release(void* address) {
  const std::lock_guard lock(mutex_);
  const Block block = block_at(address);
  std::erase_if(deliveries_, [&](const Delivery& delivery) { return delivery.block == block; });
  blocks_.erase(address);
}

PinnedMemory::Block PinnedMemory::block_at(const void* address) const {
  const auto next = blocks_.upper_bound(address);
  if (next == blocks_.begin()) return nullptr;
  const Block& block = std::prev(next)->second;
  return address < block->data() + block->size() ? block : nullptr;
}

bool PinnedMemory::holds(const void* address) {
  const std::lock_guard lock(mutex_);
  return block_at(address) != nullptr;
}

void PinnedMemory::withhold(std::span<std::byte> bytes, const Toucher& copy) {
  const std::lock_guard lock(mutex_);
  deliveries_.push_back({copy.stream, copy.clock[copy.stream], block_at(bytes.data()), bytes.data(),
                         std::vector(bytes.begin(), bytes.end())});
  std::memset(bytes.data(), kGarbage, bytes.size());
}

void PinnedMemory::deliver(const Clock& clock, const void* only) {
  const std::lock_guard lock(mutex_);
  const auto is_due = [&](const Delivery& delivery) {
    return delivery.tick <= clock[delivery.stream] &&
           (only == nullptr || delivery.block == block_at(only));
  };
  for (const Delivery& delivery : deliveries_) {
    if (is_due(delivery)) std::ranges::copy(delivery.bytes, delivery.target);
  }
  std::erase_if(deliveries_, is_due);
}

}  // namespace allstep::standin
