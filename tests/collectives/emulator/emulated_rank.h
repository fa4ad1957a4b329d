#pragma once

#include <gtest/gtest.h>

#include "collectives/nccl/communicator.h"
#include "collectives/store_gather.h"
#include "tests/collectives/emulator/emulator.h"
#include "tests/collectives/folder_store.h"

namespace allstep::test {

struct EmulatedRank {
  std::shared_ptr<detail::nccl::DeviceCommunicator> connect(
      detail::Seconds timeout = detail::Seconds(60)) const {
    return detail::nccl::connect(gpu, store, rank, size, timeout);
  }

  int rank;
  int size;
  detail::Store& store;
  std::shared_ptr<Emulator> emulator;
  detail::nccl::Gpu gpu;
};

/// Holds a stream until it is opened, which a delay could only make likely.
class Gate {
 public:
  explicit Gate(const detail::nccl::OwnedStream& stream) {
    stream->push([opened = opened_.get_future().share()] { opened.wait(); });
  }
  void open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;
};

inline detail::Buffer floats(const EmulatedRank& rank, const detail::nccl::OwnedStream& stream,
                             std::size_t count) {
  const auto memory = rank.gpu.allocate(count * sizeof(float), stream);
  std::fill_n(static_cast<float*>(memory.get()), count, 0.0F);
  return {memory.get(), count, detail::DataType::Float32, memory};
}

/// Runs `body` on a thread for each rank, with its emulated GPU current, and expects no violation.
inline void run_emulated_ranks(int size, const std::function<EmulatorOptions(int rank)>& options,
                               const std::function<void(EmulatedRank&)>& body) {
  const auto folder =
      std::filesystem::temp_directory_path() / ("allstep-" + detail::random_token());
  FolderStore store(folder);
  std::vector<std::shared_ptr<Emulator>> emulators(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    emulators[rank] = std::make_shared<Emulator>(options ? options(rank) : EmulatorOptions());
    threads[rank] = std::jthread([&, rank, emulator = emulators[rank]] {
      try {
        EmulatedRank self{rank, size, store, emulator,
                          detail::nccl::Gpu::for_local_rank(emulator, rank)};
        const detail::nccl::Gpu::Scope scope(self.gpu);
        body(self);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
      EXPECT_EQ(emulator->record().violations, std::vector<std::string>());
    });
  }
  threads.clear();
  std::filesystem::remove_all(folder);
}

}  // namespace allstep::test
