#include "runtime/reducer/lending_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <new>
#include <utility>

namespace allstep::detail {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

thread_local Lender* current_lender = nullptr;

std::byte* map_private(std::size_t bytes, int protection) {
  void* pages = ::mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return static_cast<std::byte*>(pages);
}

/// LibTorch has one CPU allocator a process, and every storage points to it for ever.
class LendingAllocator final : public c10::Allocator {
 public:
  static LendingAllocator& installed() {
    static auto* const allocator = [] {
      auto* made = new LendingAllocator;
      if (made->ordinary_->raw_deleter() != nullptr) c10::SetCPUAllocator(made);
      return made;
    }();
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    Lender* const lender = bytes >= Lending::kSmallest ? current_lender : nullptr;
    if (lender == nullptr) return ordinary_->allocate(bytes);
    if (std::shared_ptr<Alias> alias = lender->lend(bytes)) {
      void* const data = alias->data();
      const std::lock_guard lock(mutex_);
      lent_.emplace(data, std::move(alias));
      return {data, data, &release, c10::kCPU};
    }
    c10::DataPtr memory = ordinary_->allocate(bytes);
    lender->note(memory.get(), bytes);
    return memory;
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    ordinary_->copy_data(target, source, bytes);
  }

 private:
  static void release(void* data) {
    LendingAllocator& self = installed();
    std::unique_lock lock(self.mutex_);
    if (self.lent_.erase(data) > 0) return;
    lock.unlock();
    self.ordinary_->raw_deallocate(data);
  }

  c10::Allocator* ordinary_ = c10::GetCPUAllocator();
  std::mutex mutex_;
  std::map<void*, std::shared_ptr<Alias>> lent_;
};

}  // namespace

std::shared_ptr<Alias> Alias::of(std::byte* shared, std::size_t bytes) {
  const auto address = [](const std::byte* at) { return reinterpret_cast<std::uintptr_t>(at); };
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  std::byte* const first = shared - address(shared) % page;
  const std::size_t page_bytes = (shared - first + bytes + page - 1) / page * page;
  // Huge pages stay huge if both addresses are aligned alike.
  std::byte* const room = map_private(page_bytes + kHugePage, PROT_NONE);
  const std::size_t lead = (address(first) - address(room)) % kHugePage;
  if (::mremap(first, 0, page_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, room + lead) == MAP_FAILED) {
    ::munmap(room, page_bytes + kHugePage);
    return nullptr;
  }
  if (lead > 0) ::munmap(room, lead);
  ::munmap(room + lead + page_bytes, kHugePage - lead);
  return std::make_shared<Alias>(room + lead, page_bytes, room + lead + (shared - first));
}

Alias::~Alias() { ::munmap(pages_, page_bytes_); }

void Alias::detach() const {
  std::byte* const copy = map_private(page_bytes_, PROT_READ | PROT_WRITE);
  std::memcpy(copy, pages_, page_bytes_);
  if (::mremap(copy, page_bytes_, page_bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, pages_) ==
      MAP_FAILED) {
    ::munmap(copy, page_bytes_);
    throw std::bad_alloc();
  }
}

Lending::Lending(Lender* lender) : outer_(std::exchange(current_lender, lender)) {
  if (lender != nullptr) LendingAllocator::installed();
}

Lending::~Lending() { current_lender = outer_; }

}  // namespace allstep::detail
